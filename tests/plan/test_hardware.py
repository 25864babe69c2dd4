import pytest

from fleet import ConfigError
from fleet.plan.hardware import GPUS, Hardware


@pytest.mark.parametrize(
    ("text", "gpu", "nodes"),
    [
        ("8xH100", "H100", (8,)),
        ("8xh100", "H100", (8,)),
        (" 8 x  H100\n", "H100", (8,)),
        ("8XH100", "H100", (8,)),
        ("8\N{MULTIPLICATION SIGN}H200", "H200", (8,)),
        ("8*B200", "B200", (8,)),
        ("4 B300 GPUs", "B300", (4,)),
        ("H100", "H100", (1,)),
        ("H100:4", "H100", (4,)),
        ("l4x2", "L4", (2,)),
        ("2x8xH100", "H100", (8, 8)),
        ("2 x 4 x L4", "L4", (4, 4)),
        ("16xH100", "H100", (8, 8)),
        ("12xH100", "H100", (8, 4)),
        ("1x16xA100", "A100-40GB", (16,)),
        ("A100-40GB", "A100-40GB", (1,)),
        ("2xa100_80g", "A100-80GB", (2,)),
        ("A100-80GB:8", "A100-80GB", (8,)),
        ("8x NVIDIA A100-SXM4-80GB", "A100-80GB", (8,)),
        ("NVIDIA H100 80GB HBM3", "H100", (1,)),
    ],
)
def test_it_is_read_as_people_write_it(text, gpu, nodes):
    assert Hardware.parse(text) == (GPUS[gpu], nodes)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "write it as H100, 8xH100"),
        ("8", "write it as"),
        ("-1xH100", "write it as"),
        ("1.5xH100", "write it as"),
        ("2x2x2xH100", "write it as"),
        ("2xH100:8", "write it as"),
        ("0xH100", "from 1 to 65,536"),
        ("0x8xH100", "from 1 to"),
        ("999999999x8xH100", "from 1 to"),
        ("8xT4", "one of L4, A100-40GB, .*B300, not 'T4'"),
        ("L40", "not 'L40'"),
        ("H100 NVL", "not 'H100 NVL'"),  # it has other memory
        ("A100-60GB", "not 'A100-60GB'"),
        ("4xH100,4xA100", "one of"),
    ],
)
def test_what_cannot_be_read_is_refused_with_its_cause(text, message):
    with pytest.raises(ConfigError, match=f"^--hardware: .*{message}"):
        Hardware.parse(text)
