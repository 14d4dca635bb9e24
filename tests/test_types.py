"""Weight types against the gguf package."""

import subprocess

import gguf
import numpy as np
import pytest

READ = """F32 F16 BF16 Q4_0 Q4_1 Q5_0 Q5_1 Q8_0 Q2_K Q3_K Q4_K Q5_K Q6_K IQ4_NL IQ4_XS IQ2_XXS IQ2_XS IQ2_S
IQ3_XXS IQ3_S IQ1_S IQ1_M MXFP4 NVFP4 TQ1_0 TQ2_0"""

# The error on Gaussian values, as a share of their deviation. Rounding to the nearest of a fixed ladder does worse.
MOST_ERROR = {"F16": 3e-4, "BF16": 2e-3, "Q8_0": 0.006, "Q6_K": 0.018, "Q5_0": 0.042, "Q4_0": 0.084, "Q4_K": 0.074}


def recode(build, direction, kind, array):
    command = [build / "tests" / "recode", direction, str(kind.value)]
    out = subprocess.run(command, input=array.tobytes(), capture_output=True, check=True).stdout
    return np.frombuffer(out, np.float32 if direction == "decode" else np.uint8)


def round_trip(build, name, values):
    kind = gguf.GGMLQuantizationType[name]
    return gguf.quants.dequantize(recode(build, "encode", kind, values.astype(np.float32)), kind)


@pytest.mark.parametrize("name", READ.split())
def test_decodes_as_the_gguf_package(build, name):
    kind = gguf.GGMLQuantizationType[name]
    block_values, block_bytes = gguf.GGML_QUANT_SIZES[kind]
    n_blocks = (1 << 18) // block_values + 3  # enough to meet every entry of every grid
    blocks = np.random.default_rng(kind.value).integers(0, 256, n_blocks * block_bytes, np.uint8)
    with np.errstate(invalid="ignore", over="ignore"):
        np.testing.assert_array_equal(recode(build, "decode", kind, blocks), gguf.quants.dequantize(blocks, kind))


@pytest.mark.parametrize("name", MOST_ERROR)
@pytest.mark.parametrize("deviation", [0.02, 30])
def test_encoding_is_close(build, name, deviation):
    values = np.random.default_rng(1).normal(0, deviation, 1 << 15)
    assert (round_trip(build, name, values) - values).std() < MOST_ERROR[name] * deviation


@pytest.mark.parametrize("name", MOST_ERROR)
def test_encoding_flat_groups(build, name):
    values = np.repeat(np.random.default_rng(1).normal(0, 1, 1024), 32)
    assert np.abs(round_trip(build, name, values) - values).max() < 0.07 * np.abs(values).max()


@pytest.mark.parametrize("name", MOST_ERROR)
def test_encoding_odd_blocks(build, name):
    ramp, spike = np.linspace(1, 2, 256), np.eye(256)[77]
    for values in np.zeros(256), np.ones(256), -np.ones(256), ramp, -ramp, spike, -spike, ramp * 1e-38, ramp * 1e4:
        error = np.abs(round_trip(build, name, values) - values).max()
        assert error <= 0.07 * np.abs(values).max() + 1e-30
