"""The axes that the library has for each of its families. Free of torch."""

_TEXT = ("dp", "fsdp", "tp", "ep", "pp", "cp", "sp")
_WITH_A_TOWER = (*_TEXT, "encoder_cp")

AXES_BY_FAMILY = {
    **dict.fromkeys(("qwen2", "qwen3", "qwen2_moe", "qwen3_moe"), _TEXT),
    **dict.fromkeys(("llama", "mistral", "mixtral", "gemma3_text", "phi3", "gpt_oss", "deepseek_v3"), _TEXT),
    **dict.fromkeys(("qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe"), _WITH_A_TOWER),
    **dict.fromkeys(("qwen3_5", "qwen3_5_moe", "qwen4", "qwen4_moe"), _WITH_A_TOWER),
    "*": _TEXT,  # with an inferred recipe, which refuses what it can't prove
}
