"""Compiles the kernels for each supported GPU, with the arguments of a real pass, and prints how many it compiled.

`test_cuda_kernels` runs this in a process of its own, because a process either interprets kernels or compiles them.
"""

import sys
from pathlib import Path

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.runtime.jit import JITFunction, mangle_type

from thinkomni.edge.backends import cuda_decoder, cuda_int4, cuda_kernels, cuda_tuning
from thinkomni.profile import Profile

SHARED_MEMORY_KIB = {80: 163, 86: 99, 89: 99, 90: 227, 120: 99}


def record_launches(bundle_directory, profile):
    """Return the arguments and options of each kernel's last launch."""
    launches = {}

    def record(kernel, *arguments, grid, warmup, **options):
        launches[kernel] = dict(zip(kernel.arg_names, arguments, strict=True)), options

    JITFunction.run, cuda_decoder.select_matrix_class = record, lambda *_: cuda_int4.TritonInt4Matrix
    decoder = cuda_decoder.CudaDecoder(bundle_directory, profile, 8, 64, profile.group_size, device="cpu")
    decoder._forward(32)
    return launches


def compile_kernel(kernel, arguments, options, architecture):
    constants = {parameter.name: arguments[parameter.name] for parameter in kernel.params if parameter.is_constexpr}
    signature = {name: "constexpr" if name in constants else mangle_type(value) for name, value in arguments.items()}
    pointers = [index for index, value in enumerate(arguments.values()) if isinstance(value, torch.Tensor)]
    source = ASTSource(kernel, signature, constants, {(index,): [["tt.divisibility", 16]] for index in pointers})
    compiled = triton.compile(source, GPUTarget("cuda", architecture, 32), options)
    assert compiled.metadata.shared <= SHARED_MEMORY_KIB[architecture] * 1024, (kernel, architecture)
    return compiled


def compile_product(arguments, architecture):
    """Compile the tile with the most shared memory that the tuner may select."""
    group_size, limit = arguments["GROUP_SIZE"], SHARED_MEMORY_KIB[architecture] * 1024
    candidates = [cuda_tuning.list_tile_configs(count, group_size, limit) for count in cuda_decoder.GRAPH_ROW_COUNTS]
    config = max(
        (config for configs in candidates for config in configs),
        key=lambda config: cuda_tuning.estimate_shared_memory(config, group_size),
    )
    assert all(candidates)
    run_length = cuda_int4.get_run_length(divmod(architecture, 10))
    arguments = arguments | {
        "BLOCK_M": config.block_m,
        "BLOCK_N": config.block_n,
        "RUN_LENGTH": run_length,
        "USE_PTX": True,
    }
    options = {"num_warps": config.warp_count, "num_stages": config.stage_count}
    compiled = compile_kernel(cuda_kernels.multiply_int4, arguments, options, architecture)
    assert compiled.metadata.shared <= cuda_tuning.estimate_shared_memory(config, group_size), architecture
    loop = compiled.asm["ttgir"].partition("scf.for")[2].partition("scf.yield")[0]
    assert "local_alloc" not in loop, f"sm_{architecture} moves the dequantised weights through shared memory"


if __name__ == "__main__":
    launches = record_launches(Path(sys.argv[1]), Profile.model_validate_json(sys.argv[2]))
    for architecture in SHARED_MEMORY_KIB:
        for kernel, (arguments, options) in launches.items():
            if kernel is cuda_kernels.multiply_int4:
                compile_product(arguments, architecture)
            else:
                compile_kernel(kernel, arguments, options, architecture)
        print(f"sm_{architecture}:{len(launches)}")
