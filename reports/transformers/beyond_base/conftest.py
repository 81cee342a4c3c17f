"""Of all variants and meshes, the cases that the audit runs beyond `base` at tp=2."""

IN_FULL = ("llama", "qwen3_moe", "deepseek_v3")
LEFT_TO_THOSE = ("sequence_length", "pad_token_id")


def is_audited(case):
    family, variant = case.subject.family, case.subject.variant
    if str(case.mesh) != "tp=2":
        has_experts = any("expert" in key for key, _ in family.fields)
        return variant.name == "base" and (has_experts or not case.mesh.options)
    if variant.name == "base" or variant.about_usage:
        return False
    if family.name in IN_FULL or variant.name == "num_attention_heads":
        return True
    return not variant.about_sizes and variant.name not in LEFT_TO_THOSE


def pytest_collection_modifyitems(items):
    items[:] = [item for item in items if is_audited(item.callspec.params["hp_case"])]
