"""Stock's two configurations, field for field. The migration page says what becomes of each field."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from torch import fx

from ptec.exir.passes import MemoryPlanningPass


@dataclass
class EdgeCompileConfig:
    """Options of the edge dialect, which only passes and other vendors' partitioners see."""

    _check_ir_validity: bool = True
    _skip_dim_order: bool = False
    _core_aten_ops_exception_list: list[Any] = field(default_factory=list)
    preserve_ops: list[Any] = field(default_factory=list)


@dataclass
class ExecutorchBackendConfig:
    """Options of `to_executorch`. Where stock's default is one of its own objects, None stands for it."""

    passes: list[Any] = field(default_factory=list)
    memory_planning_pass: Any = field(default_factory=MemoryPlanningPass)
    propagate_device_config: Any = None
    to_out_var_pass: Any = None
    dynamic_memory_planning_mode: Any = None
    emit_stacktrace: bool = False
    extract_delegate_segments: bool = True
    segment_alignment: int = 128
    constant_tensor_alignment: int | None = None
    delegate_alignment: int | None = None
    sym_shape_eval_pass: Any = None
    remove_view_copy: bool = True
    external_constants: bool | Callable[[fx.Node], str | None] = False
    external_mutable_weights: bool = False
    emit_mutable_buffer_names: bool = False
    do_quant_fusion_and_const_prop: bool = False
    run_reinplace_pass: bool = False
    enable_non_cpu_memory_planning: bool = True
    reinplace_extra_ops: frozenset[Any] | None = None
