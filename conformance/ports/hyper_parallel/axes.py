"""The axes that the library has for each of its families. Free of torch."""

_EVERY_FAMILY = ("dp", "fsdp", "tp", "ep")
_ALL = (*_EVERY_FAMILY, "pp", "cp", "sp")

AXES_BY_FAMILY = {
    **dict.fromkeys(("qwen2", "qwen3", "qwen2_moe", "qwen3_moe"), _ALL),
    **dict.fromkeys(("llama", "mistral", "mixtral", "gemma3_text", "phi3"), _ALL),
    **dict.fromkeys(
        ("qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe"), (*_EVERY_FAMILY, "cp", "sp", "encoder_cp")
    ),
    **dict.fromkeys(("qwen3_5", "qwen3_5_moe", "qwen4", "qwen4_moe"), (*_EVERY_FAMILY, "encoder_cp")),
    "gpt_oss": (*_EVERY_FAMILY, "pp", "sp"),
    "deepseek_v3": (*_EVERY_FAMILY, "pp"),
}
