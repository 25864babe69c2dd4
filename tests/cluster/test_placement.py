import pytest

from fleet import FleetError
from fleet.cluster.nodes import compare_software
from fleet.cluster.placement import shortfall

NODES = [{"CPU": 8, "GPU": 4}, {"CPU": 8, "GPU": 4}]


@pytest.mark.parametrize(
    ("gpus", "free", "message"),
    [
        (8, 8, "8 GPU must be on one node, and the largest has 4 GPU"),
        (4, 3, "4 GPU needed, 3 GPU free"),
        (4, 6, "enough is free, but not together on one node"),
    ],
)
def test_a_shortfall_says_what_is_missing(gpus, free, message):
    said = shortfall({"a-1": [{"CPU": 1, "GPU": gpus}]}, NODES, {"CPU": 16, "GPU": free})
    assert said == f"the cluster has no room for a-1: {message}"


@pytest.mark.parametrize(
    ("other", "message"),
    [
        (("2", "0.35.0"), "node b has fleet 2, but the driver has 1"),
        (("1", "0.32.0"), "node b has vLLM 0.32.0, but node a has 0.35.0"),
        (("1", "0.35.0+cpu"), "node b needs a cuda build of vLLM"),
        (("1", None), "node b needs a cuda build of vLLM, and has none"),
    ],
)
def test_nodes_with_different_software_are_refused(other, message):
    with pytest.raises(FleetError, match=message):
        compare_software({"node a": ("1", "0.35.0"), "node b": other}, "1", "cuda", ["bf16"])


def test_kimi_k3_refuses_a_gpu_node_with_the_older_vllm():
    compare_software({"node a": ("1", "0.35.0")}, "1", "cuda", ["kimi_k3"])
    with pytest.raises(
        FleetError, match=r"node a: .*needs vLLM 0\.35 or later, not 0\.32.*constants"
    ):
        compare_software({"node a": ("1", "0.32.0+cu129")}, "1", "cuda", ["kimi_k3"])
