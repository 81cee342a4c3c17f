import json

import pytest
import torch
import torch.nn.functional as F
import transformers
from safetensors.torch import load_file, save_file

from hyper_parallel import from_pretrained, parallelize
from tests.models import mesh_of, small_model

FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [24, 16]}


def store(folder, weights, settings):
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    config = json.loads((folder / "config.json").read_text())
    config.pop("quantization_config", None)
    (folder / "config.json").write_text(
        json.dumps(config | {"quantization_config": settings} if settings else config)
    )


def in_fp8(weight, block):
    """The values, the scales, and what they stand for. The last blocks are shorter."""
    scales = F.max_pool2d(weight.abs()[None], block, ceil_mode=True)[0] / 448
    spread = torch.kron(scales, torch.ones(block))[: weight.shape[0], : weight.shape[1]]
    values = (weight / spread).to(torch.float8_e4m3fn)
    return values, scales, values.float() * spread


def write_fp8(folder):
    model = small_model("qwen3_moe").float()
    model.generation_config.max_new_tokens = 17
    for name in ("plain", "fp8"):
        model.save_pretrained(folder / name)
    plain = load_file(folder / "plain/model.safetensors")
    quantized = dict(plain)
    for key in [key for key in plain if key.endswith("proj.weight")]:
        block = plain[key].shape if "o_proj" in key else FP8["weight_block_size"]
        quantized[key], scales, plain[key] = in_fp8(plain[key], tuple(block))
        quantized[f"{key}_scale_inv"] = scales.squeeze() if "o_proj" in key else scales
    store(folder / "plain", plain, None)
    store(folder / "fp8", quantized, FP8)
    return quantized


def assert_loads_as(folder, expected, mesh, by_shards, **options):
    devices = set()
    with torch.nn.modules.module.register_module_parameter_registration_hook(
        lambda module, name, weight: devices.add(weight.device.type)
    ):
        model = from_pretrained(folder, mesh_of(mesh), **options)
    assert (devices == {"meta"}) == by_shards
    for name, weight in model.named_parameters():
        assert weight.full_tensor().equal(expected.get_parameter(name).to(weight.dtype)), name
    assert not hasattr(model.config, "quantization_config")
    return model


def load_fp8(folder):
    expected = transformers.AutoModelForCausalLM.from_pretrained(folder / "plain")
    assert_loads_as(folder / "fp8", expected, "fsdp=2", True, ep=2)
    assert_loads_as(folder / "fp8", expected, "tp=2", False, validate=True)
    model = assert_loads_as(folder / "fp8", expected, "tp=2", True, dtype="bfloat16", use_cache=False)
    assert (model.dtype, model.config.use_cache) == (torch.bfloat16, False)
    assert model.generation_config.max_new_tokens == 17


def test_fp8_is_dequantized_shard_by_shard(ranks, tmp_path):
    write_fp8(tmp_path)
    ranks(2).run(load_fp8, tmp_path)


def refusal(folder):
    with pytest.raises((NotImplementedError, ValueError)) as caught:
        from_pretrained(folder, mesh_of("tp=2"))
    return str(caught.value)


def test_what_would_lose_its_scales_is_refused_by_name(ranks, tmp_path):
    weights, key = write_fp8(tmp_path), "model.layers.0.self_attn.q_proj.weight"
    renamed = {name.replace(f"{key}_scale_inv", f"{key}_scale"): each for name, each in weights.items()}
    for stored, settings, message in [
        (weights, None, "no quantization_config"),
        (weights, {"quant_method": "modelopt"}, "quant_method='modelopt'"),
        (renamed, FP8, f"without {key}_scale_inv"),
        (weights | {f"{key}_scale_inv": torch.ones(7, 7)}, FP8, "no grid of blocks"),
    ]:
        store(tmp_path / "fp8", stored, settings)
        assert all(message in each for each in ranks(2).run(refusal, tmp_path / "fp8"))


def split_fp8_modules():
    model = small_model()
    model.lm_head.to(torch.float8_e4m3fn)
    with pytest.raises(NotImplementedError, match=r"lm_head\.weight is quantized to torch\.float8_e4m3fn"):
        parallelize(model, mesh_of("tp=2"))
    model.is_quantized, model.config.quantization_config = True, transformers.FineGrainedFP8Config()
    with pytest.raises(NotImplementedError, match="quant_method='fp8'"):
        parallelize(model, mesh_of("tp=2"))


def test_a_model_that_is_still_quantized_is_refused(ranks):
    ranks(2).run(split_fp8_modules)


def load_mxfp4(folder):
    settings = transformers.Mxfp4Config(dequantize=True)
    expected = transformers.AutoModelForCausalLM.from_pretrained(folder, quantization_config=settings)
    assert_loads_as(folder, expected, "tp=2", False)


def test_mxfp4_is_dequantized_by_transformers(ranks, tmp_path):
    small_model("gpt_oss", intermediate_size=32).bfloat16().save_pretrained(tmp_path)
    weights = load_file(tmp_path / "model.safetensors")
    for key in [key for key in weights if key.endswith(("gate_up_proj", "down_proj"))]:
        experts, inputs, outputs = weights.pop(key).shape
        shape = (experts, outputs, inputs // 32)
        weights[f"{key}_blocks"] = torch.randint(256, (*shape, 16), dtype=torch.uint8)
        weights[f"{key}_scales"] = torch.randint(120, 124, shape, dtype=torch.uint8)
    store(tmp_path, weights, {"quant_method": "mxfp4"})
    ranks(2).run(load_mxfp4, tmp_path)
