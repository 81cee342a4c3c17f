import conformance
from conformance.families.catalogue import FAMILIES
from conformance.families.subject import Subject
from conformance.judge.decoding import prompt_arguments


def test_a_prompt_without_a_mask_never_holds_the_pad_id():
    for seed in range(100):
        arguments = prompt_arguments(Subject(FAMILIES["qwen3"], seed=seed), "one-token prompts", 0)
        assert arguments["pad_token_id"] not in arguments["input_ids"]


class OnlyWithACache(conformance.Port):
    def build(self, model, mesh):
        return model

    def generate(self, model, **arguments):
        if not arguments["use_cache"]:
            raise NotImplementedError
        return model.generate(**arguments)


def test_a_port_may_decline_a_further_mode():
    (case,) = conformance.assert_conforms(
        OnlyWithACache, "qwen3", mesh="dp=2", variants="base", checks="generation"
    )
    assert case["notes"] == ["the port has no generation without a cache"]
