"""Ports that compute the rotary tables themselves. Each fault shows only with some scaling."""

import copy

import hyper_parallel


def _with_rotary_settings(model, mesh, change):
    config = copy.deepcopy(model.config)
    config.rope_parameters = change(config.rope_parameters)
    model.model.rotary_emb = type(model.model.rotary_emb)(config)
    return hyper_parallel.parallelize(model, mesh)


def rebuilds_the_tables(model, mesh):
    return _with_rotary_settings(model, mesh, dict)


def ignores_llama3_scaling(model, mesh):
    def change(settings):
        return settings | {"rope_type": "default"} if settings["rope_type"] == "llama3" else settings

    return _with_rotary_settings(model, mesh, change)


def ignores_the_long_factors(model, mesh):
    return _with_rotary_settings(
        model, mesh, lambda settings: settings | {"long_factor": settings["short_factor"]}
    )
