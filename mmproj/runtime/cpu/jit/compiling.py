"""From LLVM's IR to machine code. llvmlite is called here and nowhere else."""

import os
import threading
from typing import Any, NamedTuple

from mmproj.runtime.cpu.jit.instructions import InstructionSet

ENTRY = "kernel"

# A child that was forked in the middle of a compilation would wait for ever on llvmlite's own lock.
_compiling = threading.Lock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_compiling.acquire, after_in_parent=_compiling.release, after_in_child=_compiling.release
    )


class MachineCode(NamedTuple):
    address: int
    engine: Any
    """It owns the memory that holds the code."""


def compiled(text: str, instructions: InstructionSet) -> MachineCode:
    """The function named `ENTRY`. It uses no instruction outside the set, whatever else this CPU has."""
    features = ",".join(f"+{name.replace('_', '').replace('fma3', 'fma')}" for name in instructions.features)
    with _compiling:
        from llvmlite import binding as llvm  # only now, so that a process that runs no kernel does not load LLVM

        llvm.initialize_native_target()
        llvm.initialize_native_asmprinter()
        machine = llvm.Target.from_default_triple().create_target_machine("x86-64", features, opt=2, jit=True)
        module = llvm.parse_assembly(text, llvm.create_context())
        module.verify()
        # Kernels are unrolled and vectorised as they are written, so all they need is their variables in registers.
        passes = llvm.create_new_module_pass_manager()
        passes.add_sroa_pass()
        passes.run(module, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options(speed_level=1)))
        engine = llvm.create_mcjit_compiler(module, machine)
        engine.finalize_object()
        return MachineCode(engine.get_function_address(ENTRY), engine)
