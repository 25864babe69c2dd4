"""The Python names that the docs of release 0.1.0 showed."""

import dataclasses
import inspect
from contextlib import AbstractContextManager
from operator import attrgetter

import pytest

import fleet
from fleet import Fleet
from fleet.config import load_config
from fleet.plan import make_plan

# Those docs made all of `fleet.__all__` public.
NAMES = """
    Batch ConfigError DeferralStatus ErrorKind Fleet FleetError KernelStatus PendingBatch
    PublishRejected PublishReport ReplicaState ReplicaStatus Rollout Sampling Status attach_trl main
"""
# Each call's positional parameters, and then its options.
CALLS = {
    "Fleet.start": ("config", "overrides"),
    "Fleet.connect": ("run_dir", "run_dir"),
    "Fleet.generate": ("self prompts sampling", "pool tag"),
    "Fleet.submit": ("self prompts sampling", "pool tag"),
    "Fleet.stream": ("self prompts sampling", "pool tag"),
    "Fleet.score": ("self sequences", "pool"),
    "Fleet.publish": ("self weights", "reference"),
    "Fleet.scale": ("self replicas", "pool"),
    "Fleet.log": ("self metrics", ""),
    "Fleet.status": ("self", ""),
    "Fleet.close": ("self", ""),
    "PendingBatch.result": ("self", ""),
    "Status.max_model_len": ("self pool", "pool"),
    "attach_trl": ("trainer fleet", "pool"),
    "main": ("arguments", ""),
}
FIELDS = {
    "Batch": "rollouts",
    "Rollout": """
        prompt_ids token_ids text logprobs top_logprobs routed_experts weight_versions
        finish_reason replica error error_detail
    """,
    "PublishReport": "version step replicas bytes transport seconds",
    "Status": "version step replicas halted",
    "ReplicaStatus": """
        name pool profile state version pid node restarts max_model_len reason kernel
    """,
    "KernelStatus": "method experts builds conversions deferral",
}
VALUES = {
    "ErrorKind": """
        non_finite prompt_too_long invalid_prompt timeout replica_lost wrong_version engine_error
    """,
    "ReplicaState": "starting stale reloading serving quarantined draining removed failed",
}


@pytest.mark.parametrize("name", NAMES.split())
def test_a_name_is_public(name):
    assert name in fleet.__all__
    assert callable(getattr(fleet, name))


@pytest.mark.parametrize("name", CALLS)
def test_a_call_takes_its_arguments_and_needs_no_others(name):
    signature = inspect.signature(attrgetter(name)(fleet))
    positional, options = map(str.split, CALLS[name])
    required = [parameter for parameter in positional if parameter not in options]
    signature.bind(*required)
    assert list(signature.bind(*positional).arguments) == positional
    signature.bind(**dict.fromkeys(positional + options))


@pytest.mark.parametrize("name", FIELDS)
def test_a_result_has_its_fields(name):
    fields = {field.name for field in dataclasses.fields(getattr(fleet, name))}
    assert fields >= set(FIELDS[name].split())


@pytest.mark.parametrize("name", VALUES)
def test_an_enum_has_its_members_and_they_equal_their_text(name):
    values = VALUES[name].split()
    assert [getattr(fleet, name)[value.upper()] for value in values] == values


def test_sampling_takes_every_field():
    given = {
        "n": 8,
        "max_tokens": 256,
        "temperature": 0.5,
        "top_p": 0.9,
        "top_k": 5,
        "seed": 1,
        "stop": ("\n",),
        "stop_token_ids": (0,),
        "ignore_eos": True,
        "top_logprobs": 20,
    }
    sampling = fleet.Sampling(**given)
    assert {name: getattr(sampling, name) for name in given} == given


def test_errors_share_their_base():
    assert issubclass(fleet.ConfigError, fleet.FleetError)
    assert issubclass(fleet.PublishRejected, fleet.FleetError)


def test_a_fleet_is_a_context_manager_that_streams_asynchronously():
    assert issubclass(Fleet, AbstractContextManager)
    assert inspect.isasyncgenfunction(Fleet.stream)


def test_a_fleet_has_its_attributes(project):
    plan = make_plan(load_config({"model": "model", "pools": {"rollout": {}}}))
    handle = Fleet(plan, None, project / "run")  # with no coordinator behind it
    assert (handle.run_dir, handle.model) == (project / "run", "model")
    assert handle.tokenizer.eos_token == "<eos>"
