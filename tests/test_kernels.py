"""How the kernels live in a process: threads, forks, caches, imports and compilation for a GPU."""

import multiprocessing
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from helpers import assert_near, python

from varifocal import kernels, losses, ops
from varifocal.kernels import threads


def job(_=None):
    generator = torch.Generator().manual_seed(0)
    x, features = torch.randn(4000, 80, generator=generator), torch.randn(1, 32, 40, 40, generator=generator)
    star = ops.star_conv2d(features, features[:, :4].abs(), torch.ones(32, 32, 3, 3))
    return losses.varifocal_loss(x, torch.arange(4000) % 81, reduction="sum") + star.abs().mean()


def test_concurrent_callers_get_the_same_result():
    with ThreadPoolExecutor(4) as pool:
        assert_near(torch.stack(list(pool.map(job, range(12)))), job().expand(12), 1e-6)


@pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="needs fork")
def test_forked_loader_workers():
    expected = job()
    loader = torch.utils.data.DataLoader(
        [0, 1], num_workers=2, collate_fn=job, multiprocessing_context="fork", timeout=60
    )
    assert_near(torch.stack(list(loader)), expected.expand(2), 1e-6)


@pytest.mark.parametrize("openmp", [True, False])
def test_ranges_follow_torchs_thread_count_and_pass_errors_on(monkeypatch, openmp):
    monkeypatch.setattr(threads, "_openmp_parallel", threads._openmp_parallel if openmp else None)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    assert threads.map_ranges(lambda *bounds: bounds, 10, 1) == [(0, 3), (3, 6), (6, 10)]
    with pytest.raises(ZeroDivisionError):
        threads.map_ranges(lambda start, _: 1 / (start - 3), 10, 1)


def test_backends_are_named_and_checked():
    assert [kernels.backend_for(torch.zeros(1, dtype=d)) for d in (torch.half, torch.double)] == ["numba", "torch"]
    with pytest.raises(ValueError), kernels.use_backend("fortran"):
        pass


def test_imports_are_light_and_kernels_come_from_the_disk():
    job()
    python(
        "-c",
        """
import sys, torch
from varifocal import losses, ops
assert not {"numba", "timm", "matplotlib", "varifocal.training", "torch._dynamo"} & set(sys.modules)
losses.varifocal_loss(torch.zeros(2, 3), torch.tensor([0, 3]))
ops.star_conv2d(torch.zeros(1, 1, 2, 2), torch.ones(1, 4, 2, 2), torch.ones(1, 1, 3, 3))
from varifocal.kernels import float32_math, pointwise_numba, star_numba
for kernel in float32_math.compile_loop(pointwise_numba._sparse_loop, losses.formulas.varifocal, 2), star_numba._sample:
    assert kernel.stats.cache_hits and not kernel.stats.cache_misses
assert "torch._dynamo" not in sys.modules
""",
    )


def test_works_where_no_cache_can_be_written():
    python(
        "-c",
        """
import torch
from numba.core import caching
def refuse(self):
    raise PermissionError
caching._CacheLocator.ensure_cache_path = refuse
from varifocal import ops
from varifocal.kernels import nms_numba
assert ops.nms(torch.tensor([[0.0, 0, 1, 1]] * 2), torch.tensor([0.1, 0.2]), 0.5).tolist() == [1]
assert nms_numba.greedy.stats.cache_path is None
""",
    )


def test_triton_kernels_compile_for_sm_90(tmp_path):
    pytest.importorskip("triton")
    script = """
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from varifocal.kernels import pointwise_triton, star_triton
from varifocal.losses import formulas

def build(kernel, types, **constants):
    signature = {name: "constexpr" if name in constants else types.get(name, "*fp32") for name in kernel.arg_names}
    assert triton.compile(ASTSource(kernel, signature, constants), GPUTarget("cuda", 90, 32)).asm["cubin"]

counts = dict(cross_entropy=3, smoothed_focal=4, varifocal=4, quality_focal=1, matchability=2, gaussian_focal=2)
for name, count in counts.items():
    dense = count != 4
    types = dict.fromkeys(["count", "classes", "inner", "ignore_index", "background"], "i32")
    types |= dict(params=("fp32",) * count, targets="*fp32" if dense else "*i64")
    absent = dict.fromkeys(["quality", "weight", "class_weight", "grads"] if dense else ["values"])
    formula = pointwise_triton.bind(getattr(formulas, name), not dense)
    build(pointwise_triton.kernel, types, formula=formula, DENSE=dense, WIDE_INDEX=dense, BLOCK=1024, **absent)
types = dict(cells="*i64", count="i32", height="i32", width="i32")
for absent in [], ["grad_features", "grad_distances"]:
    build(star_triton.kernel, types, channels=96, ROWS=32, CHANNELS=64, **dict.fromkeys(absent))
"""
    python("-c", script, TRITON_INTERPRET="0", TRITON_CACHE_DIR=str(tmp_path))
