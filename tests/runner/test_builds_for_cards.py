"""The real step, compiled for each card on a machine that needs none."""

import functools

import jax
import pytest

from benchmarks.card_costs.launches import launches_a_layer, launches_between_layers
from benchmarks.compile_report import MODELS, Forward, Sampler, hardware_of
from benchmarks.cross_compile import compile_for
from benchmarks.precompile import card_lowerings
from benchmarks.shapes import write_config
from jaxllm import EngineArgs
from jaxllm.engine.startup.build import plan_memory
from jaxllm.runner.kv_cache.arrays import read_pages, write_pages
from jaxllm.runner.step import functions
from jaxllm.runner.step.packing import DRAW_WORDS
from jaxllm.runner.step.programs import Programs
from jaxllm.sampling import edits, logprobs, processors
from jaxllm.sampling.settings import WORDS, Mode
from pallas_kernels.compiling import COMPILER_OPTIONS
from pallas_kernels.experts import ClampedGating, Gating, route
from pallas_kernels.experts.mma import GroupedMatmul
from tests.support import needs_cuda_plugin, needs_mosaic, slow_case

pytestmark = needs_cuda_plugin

ATTENTION_KERNELS = {
    "mosaic": {"write_for_attention", "paged_attention"},
    "wgmma": {"write_for_attention", "paged_attention", "merge_attention"},
    "triton": {"paged_attention", "merge_attention"},
}


def has_kernels(target):
    """Before Mosaic's, only Triton's exist, and a T4 cannot run those."""
    return target != "t4" or jax.__version_info__ >= (0, 11, 2)


def spilling(usage):
    """Attention's tallest tiles use every register, and for some shapes reload one pair a block."""
    allowed = {"paged_attention": 8}
    return [kind for kind, each in usage.items() if each.spill_bytes > allowed.get(kind, 0)]


def assert_lean(target, forward, backend=None):
    build, kv_caches = forward.build, forward.cache.arrays
    assert not forward.large_copies()
    assert not (build.sorts or build.sliced_kernels)
    aliased = build.compiled.memory_analysis().alias_size_in_bytes
    assert aliased >= sum(kv_cache.size * kv_cache.dtype.itemsize for kv_cache in kv_caches)
    assert build.temporary_bytes < forward.plan.temporaries
    if has_kernels(target):
        usage = forward.usage()
        backend = backend or ("triton" if jax.__version_info__ < (0, 11, 2) else "mosaic")
        assert {name for name in usage if "attention" in name} == ATTENTION_KERNELS[backend]
        assert not spilling(usage)
        assert build.is_capturable


@pytest.fixture
def default_kernels(request):
    """Where JAX has the Mosaic kernel, it is the default, and must need nothing of Triton."""
    if jax.__version_info__ >= (0, 11, 2):
        request.getfixturevalue("without_triton")


@pytest.mark.parametrize("target", MODELS)
def test_a_decode_step(target, default_kernels):
    two, three = (Forward.compile(target, MODELS[target], 64, num_hidden_layers=n) for n in (2, 3))
    assert_lean(target, three)
    if has_kernels(target):
        assert 4 < three.build.launches - two.build.launches <= 13


@pytest.mark.slow
@needs_mosaic
@pytest.mark.parametrize("shape", ["qwen3-0.6b", "llama-3.1-8b"])
@pytest.mark.parametrize("target", ["h100", "l4", "t4"])
def test_a_dense_layer_decodes_in_eight_launches(target, shape):
    assert launches_a_layer(shape, target) == 8


@needs_mosaic
def test_a_step_gives_no_kernel_a_pointer_into_its_packed_buffer():
    forward = Forward.compile("a100", "llama-3.1-8b", 768, num_hidden_layers=1)
    # XLA takes this shortcut only for a slice whose length is a multiple of 256 bytes.
    assert forward.structure.backends[0].work_size(768) % 64 == 0
    assert not forward.build.sliced_kernels


@pytest.mark.slow
@pytest.mark.parametrize("shares", [False, True])
@pytest.mark.parametrize("target", MODELS)
def test_a_step_with_drafts_or_shared_prefixes(target, shares, default_kernels):
    settings, options = {"max_num_seqs": 64 if shares else 8}, {"shares": shares, "draft_tokens": 7}
    forward = Forward.compile(
        target, MODELS[target], 64, 0, settings, **options, num_hidden_layers=3
    )
    assert forward.structure.packing(64).max_draws == 64
    assert_lean(target, forward)
    assert not has_kernels(target) or launches_between_layers(forward.build) <= 13


@pytest.mark.parametrize(
    ("target", "shape", "tokens"),
    [
        slow_case("h100", "qwen3-30b-a3b", 64),
        slow_case("h100", "qwen3-30b-a3b", 8192),
        slow_case("a100", "qwen3-30b-a3b", 2048),
        slow_case("l4", "granite-3.1-1b-a400m", 16),
        slow_case("t4", "granite-3.1-1b-a400m", 64),
        slow_case("t4", "granite-3.1-1b-a400m", 2048),
    ],
)
def test_a_step_with_experts(target, shape, tokens, default_kernels):
    forward = Forward.compile(target, shape, tokens, form=2, num_hidden_layers=2)
    build = forward.build
    assert not (forward.large_copies() or build.sorts)
    assert build.temporary_bytes < forward.plan.temporaries
    has_kernel = jax.__version_info__ >= (0, 11, 2)
    # XLA's attention loops, and XLA copies a large model's experts in turns.
    loops = not has_kernels(target) or ("30b" in shape and not has_kernel)
    assert build.is_capturable != loops
    if has_kernel:
        usage = forward.usage()
        assert "gated_expert_product" in usage
        assert not spilling(usage)
        assert tokens > 64 or launches_between_layers(build) <= 13


@pytest.mark.slow
@needs_mosaic
@pytest.mark.parametrize(
    ("target", "tokens", "experts", "hidden", "gating"),
    [
        ("h100", 64, 512, 1024, Gating()),
        ("a100", 16, 248, 3072, Gating()),
        ("l4", 512, 32, 2048, ClampedGating(1.702, 7.0)),
        ("t4", 128, 256, 3072, ClampedGating(1.702, 7.0)),
    ],
)
def test_the_kernels_for_experts_at_their_limits(target, tokens, experts, hidden, gating):
    card = hardware_of(target)
    kernels, dtype = GroupedMatmul(card.capability), card.fast_dtype(None)
    assert kernels.can_score(min(tokens, 16), experts, hidden)

    def first_half(x, gain, router, logits, weights, bias):
        tile = kernels.tile(4 * tokens, experts)
        rows, routes = kernels.route(x.astype(dtype), logits, 4, tile, renormalise=True)
        inner = kernels.multiply(rows, weights, routes, dtype, gating, bias)
        return inner, kernels.score(x[:16], gain, 1e-6, router)

    of = functools.partial(jax.ShapeDtypeStruct, dtype="float32")
    router, weights = (of((n * experts, hidden), dtype=dtype) for n in (1, 256))
    arguments = of((tokens, hidden)), of((hidden,)), router, of((tokens, experts)), weights
    build = compile_for(target, first_half, *arguments, of((experts, 256)))
    spills = [build.usage(name).spill_bytes for name in build.ptx if "expert" in name]
    assert spills == [0, 0, 0] and not build.copies_of(weights)


@pytest.mark.slow
def test_routing_in_xla_takes_few_launches():
    def routed(x, logits, count):
        rows, routes = route(x, logits, 8, 16, renormalise=True, count=count)
        return routes.combine(jax.lax.optimization_barrier(rows)), routes.tile_experts

    of = jax.ShapeDtypeStruct
    arguments = of((64, 1024), "float16"), of((64, 32), "float32"), of((1,), "int32")
    build = compile_for("t4", routed, *arguments, compiler_options=COMPILER_OPTIONS)
    assert build.launches <= 10


@pytest.mark.slow
@pytest.mark.parametrize(("target", "tokens"), [("t4", 16), ("a100", 2048)])
def test_a_step_with_int8_experts(target, tokens):
    settings = {"quantization": "int8"}
    forward = Forward.compile(target, "qwen3-30b-a3b", tokens, 0, settings, num_hidden_layers=1)
    assert forward.build.temporary_bytes < forward.plan.temporaries


@pytest.mark.slow
@needs_mosaic
@pytest.mark.parametrize("tokens", [64, 2048])
@pytest.mark.parametrize(
    ("target", "name"),
    [("h100", "wgmma"), ("h100", "triton"), ("a100", "triton"), ("l4", "triton")],
)
def test_a_step_with_another_candidate(target, name, tokens):
    settings = {"attention_backend": name}
    forward = Forward.compile(target, MODELS[target], tokens, 0, settings, num_hidden_layers=2)
    assert_lean(target, forward, name)


@pytest.mark.slow
@pytest.mark.parametrize("target", ["h100", "t4"])
def test_layers_that_share_a_large_kv_cache_array_copy_and_recompute_nothing(target):
    pages = {"num_gpu_blocks_override": {"h100": 50021, "t4": 8191}[target]}
    forward = Forward.compile(target, "gemma-3-4b", 64, 0, pages, form=2, num_hidden_layers=12)
    assert len(forward.cache.arrays) == 2
    assert not forward.large_copies() and forward.build.is_capturable == has_kernels(target)
    assert forward.build.temporary_bytes < forward.plan.temporaries
    assert ".remat" not in forward.build.hlo


def test_the_plan_counts_the_float32_copies_that_bfloat16_needs_on_a_t4():
    settings = {"dtype": "bfloat16", "max_num_seqs": 16}
    forward = Forward.compile("t4", "qwen2.5-3b", 16, 0, settings, num_hidden_layers=1)
    logits = functools.partial(functions.compute_logits, forward.structure, 16)
    hidden, options = jax.ShapeDtypeStruct((16, 2048), "float32"), COMPILER_OPTIONS
    head = compile_for("t4", logits, forward.weights.head, hidden, compiler_options=options)
    assert 4 * 151936 * 2048 <= head.temporary_bytes < forward.plan.temporaries


@pytest.mark.parametrize("target", MODELS)
def test_a_prefill_step(target, default_kernels):
    tokens = hardware_of(target).default_token_budget
    forward = Forward.compile(target, MODELS[target], tokens, num_hidden_layers=2)
    assert_lean(target, forward)


@pytest.mark.parametrize("target", ["l4", "t4"])
def test_a_single_key_value_head_does_not_copy_the_kv_cache(target):
    forward = Forward.compile(
        target, MODELS[target], 64, num_hidden_layers=2, num_key_value_heads=1
    )
    assert not forward.large_copies()


@pytest.mark.parametrize("shape", ["gemma-2-2b", "minilm"])
@pytest.mark.parametrize("target", ["l4", "t4"])
def test_windows_caps_and_encoders(target, shape):
    forward = Forward.compile(target, shape, 128, num_hidden_layers=2)
    assert not forward.large_copies()
    assert forward.build.temporary_bytes < forward.plan.temporaries
    assert forward.build.is_capturable == has_kernels(target)


@pytest.mark.parametrize(
    ("target", "tokens"), [("h100", 64), ("h100", 8192), ("a100", 64), ("l4", 2048), ("t4", 64)]
)
def test_a_step_with_adapters(target, tokens):
    forward = Forward.compile(target, MODELS[target], tokens, slots=11, num_hidden_layers=1)
    assert not forward.large_copies()
    assert forward.build.temporary_bytes < forward.plan.temporaries
    assert not any(map(forward.build.copies_of, jax.tree.leaves(forward.weights.adapters)))
    assert forward.build.is_capturable == has_kernels(target)
    if jax.__version_info__ >= (0, 11, 2):
        kernels = [forward.build.usage(name) for name in forward.build.ptx if "lora" in name]
        assert len(kernels) >= 2 and not any(kernel.spill_bytes for kernel in kernels)


@pytest.mark.parametrize(("target", "tokens"), [("t4", 64), ("t4", 2048), ("h100", 64)])
def test_int8_weights_are_read_as_they_are(target, tokens):
    settings = {"quantization": "int8"}
    forward = Forward.compile(target, "llama-3.1-8b", tokens, 0, settings, num_hidden_layers=1)
    assert not forward.large_copies()
    assert forward.build.temporary_bytes < forward.plan.temporaries
    hidden = jax.ShapeDtypeStruct((64, 4096), "float32")
    logits = functools.partial(functions.compute_logits, forward.structure, 64)
    options = {"compiler_options": COMPILER_OPTIONS}
    head = compile_for(target, logits, forward.weights.head, hidden, **options)
    assert head.temporary_bytes < 128256 * 4096 / 2


def test_the_plan_allows_for_padding_matrices_of_odd_sizes():
    odd = {"vocab_size": 32001, "intermediate_size": 14333, "num_hidden_layers": 1}
    forward = Forward.compile("t4", "llama-3.1-8b", 3, **odd)
    logits = functools.partial(functions.compute_logits, forward.structure, 3)
    hidden, options = jax.ShapeDtypeStruct((3, 4096), "float32"), COMPILER_OPTIONS
    head = compile_for("t4", logits, forward.weights.head, hidden, compiler_options=options)
    assert max(head.temporary_bytes, forward.build.temporary_bytes) < forward.plan.temporaries


@pytest.mark.parametrize("target", ["l4", "t4"])
def test_a_step_in_a_fixed_order(target):
    settings = {"batch_invariant": True}
    forward = Forward.compile(target, MODELS[target], 256, 0, settings, num_hidden_layers=1)
    assert not forward.large_copies()
    assert forward.build.temporary_bytes < forward.plan.temporaries


@pytest.mark.slow
@pytest.mark.parametrize("target", MODELS)
def test_the_plan_bounds_every_program_after_the_forward_pass(target):
    forward = Forward.compile(
        target, MODELS[target], 256, 0, {"max_logprobs": -1}, (0,), num_hidden_layers=1
    )
    plan, dims, weights, kv_cache = (
        forward.plan,
        forward.dimensions,
        forward.weights,
        forward.cache.arrays[0],
    )
    rows, vocab = plan.max_num_seqs, dims.vocab

    def of(*shape, dtype="int32"):
        return jax.ShapeDtypeStruct(shape, dtype)

    bound = functools.partial
    logits, x = of(rows, vocab, dtype="float32"), of(256, dims.hidden, dtype="float32")
    ids, draws, floors = of(rows), of(rows, DRAW_WORDS + WORDS), of(rows, dtype="float32")
    pages = of(rows, kv_cache.size // 8191, dtype=kv_cache.dtype)
    ban = jax.tree_util.Partial(lambda history, scores: scores.at[history.tokens].add(-1.0))
    programs = [
        (bound(functions.compute_logits, forward.structure, rows), weights.head, x),
        (bound(functions.final_hidden_states, forward.structure), weights.norm, x, ids),
        (bound(functions.summed_hidden_states, forward.structure), weights.norm, x, of(rows, 2)),
        *((bound(logprobs.report, top), logits, ids, of(rows, 2048)) for top in (32, 2048, vocab)),
        (logprobs.normalisers, logits),
        (functions.as_sampled.__wrapped__, logits, draws, floors),
        (edits.apply_masks, logits, of(rows, -(-vocab // 32), dtype="uint32")),
        (edits.penalise, logits, of(rows, vocab), ids, of(rows, 3, dtype="float32")),
        (processors.process, logits, ban, of(rows, plan.max_model_len), of(4, rows)),
        (edits.penalise, logits, of(rows, vocab), ids, of(rows, 3, dtype="float32"), of(rows, 16)),
        (processors.process, logits, ban, of(rows, plan.max_model_len), of(4, rows), of(rows, 16)),
        (bound(read_pages, 8191), [kv_cache], ids),
    ]
    options = {"compiler_options": COMPILER_OPTIONS}
    builds = [compile_for(target, *program, **options) for program in programs]
    builds += [compile_for(target, write_pages, [kv_cache], ids, [pages], donate_argnums=(0,))]
    builds += [Sampler.compile(target, rows, vocab, mode).build for mode in Mode]
    temporaries = [build.temporary_bytes for build in (*builds, forward.build)]
    assert plan.temporaries / 8 < max(temporaries) < plan.temporaries
    for build in (*builds, forward.build):
        memory = build.compiled.memory_analysis()
        assert memory.output_size_in_bytes - memory.alias_size_in_bytes < plan.steps / 2


@pytest.mark.parametrize(
    ("cards", "tokens", "depth"),
    [(4, 64, 2), slow_case(4, 8192, 80), slow_case(8, 8192, 80), slow_case(8, 64, 80)],
)
def test_llama_70b_on_several_h100s(cards, tokens, depth, tmp_path):
    settings = {"tensor_parallel_size": cards}
    forward = Forward.compile("h100", "llama-3.1-70b", tokens, 0, settings, num_hidden_layers=depth)
    assert_lean("h100", forward)
    assert forward.build.collectives() == {"all-reduce": 2 * depth + 1}  # One is the embedding's.
    plan = plan_memory(EngineArgs(write_config("llama-3.1-70b", tmp_path), **settings), "h100")
    assert plan.weights == pytest.approx(2 * 70.55e9 / cards, rel=0.001)
    assert plan.max_num_batched_tokens == 8192 and plan.max_model_len == 131072
    assert forward.build.temporary_bytes < plan.temporaries and plan.total <= plan.limit
    held = forward.build.compiled.memory_analysis().argument_size_in_bytes
    assert held < forward.plan.weights + forward.plan.cache + 2**22


def test_sharded_adapters_int8_and_the_head_gather_only_the_logits():
    settings = {"tensor_parallel_size": 4, "quantization": "int8"}
    forward = Forward.compile("h100", "llama-3.1-70b", 64, 3, settings, num_hidden_layers=1)
    assert forward.build.collectives() == {"all-reduce": 3} and not forward.large_copies()
    placement, hidden = forward.structure.placement, jax.ShapeDtypeStruct((64, 8192), "float32")
    programs = Programs(forward.structure, hardware_of("h100"), fixed_order=False)
    logits = functools.partial(programs.logits.__wrapped__, 64)
    count = jax.ShapeDtypeStruct((1,), "int32")
    head = jax.tree.map(placement.stacked_type, forward.weights.head)
    options = {"mesh": placement.mesh, "compiler_options": COMPILER_OPTIONS}
    build = compile_for("h100", logits, head, hidden, count, **options)
    assert build.collectives() == {"all-gather": 1}
    assert build.temporary_bytes < 4 * 4 * 64 * 128256


@needs_mosaic
@pytest.mark.parametrize(
    ("target", "settings"),
    [
        ("a100", {}),
        slow_case("t4", {"enable_lora": True}),
        slow_case("h100", {"tensor_parallel_size": 2, "enable_lora": True}),
        slow_case("h100", {"tensor_parallel_size": 2, "batch_invariant": True}),
    ],
)
def test_what_a_card_compiles_ahead_does_compile(target, settings, tmp_path, without_triton):
    folder = write_config("qwen2.5-0.5b", tmp_path, num_hidden_layers=1, vocab_size=1000)
    limits = {"max_num_seqs": 16, "max_num_batched_tokens": 16, "max_model_len": 256}
    args = EngineArgs(folder, num_gpu_blocks_override=64, **limits, **settings)
    lowerings, _ = card_lowerings(target, args)
    # The second forward pass is Mosaic's for shared prefixes.
    forward_passes = 1 if "batch_invariant" in settings else 2
    assert len(lowerings) == 1 + len(Mode) + forward_passes
    for lowering in lowerings[:2] + lowerings[1 + len(Mode) :]:
        assert all(each.compile().as_text() for each in lowering())


def test_logprobs_and_page_copies_need_little_memory():
    logits, ids = (
        jax.ShapeDtypeStruct((256, 151936), "float32"),
        jax.ShapeDtypeStruct((256,), "int32"),
    )
    named = jax.ShapeDtypeStruct((256, 8), "int32")
    build = compile_for("l4", functools.partial(logprobs.report, 32), logits, ids, named)
    assert build.temporary_bytes < 4 * logits.size
    kv_cache = jax.ShapeDtypeStruct((8191, 2, 8, 16, 128), "bfloat16")
    pages = jax.ShapeDtypeStruct((256, kv_cache.size // 8191), kv_cache.dtype)
    read = compile_for("l4", functools.partial(read_pages, 8191), [kv_cache], ids)
    write = compile_for("l4", write_pages, [kv_cache], ids, [pages], donate_argnums=(0,))
    assert not read.copies_of(kv_cache) and not write.copies_of(kv_cache)


@pytest.mark.parametrize("target", MODELS)
def test_the_costliest_sampler(target):
    sampler = Sampler.compile(target, 256, 151936, max(Mode))
    assert not sampler.build.sorts
    assert sampler.build.is_capturable
    if jax.__version_info__ < (0, 11, 2):  # XLA finds the cut-off.
        assert 2 < sampler.passes <= (14 if target == "h100" else 10)
    else:
        assert 2 < sampler.passes <= 4 and not sampler.build.copies_of(sampler.logits)
        assert not sampler.build.usage("cutoff_mosaic_gpu_kernel").spill_bytes


def test_the_report_sees_a_copy_a_sort_and_a_loop():
    def wasteful(x, n):
        return x.T, jax.lax.fori_loop(0, n, lambda _, row: (row * row).sort(), x[0])

    x = jax.ShapeDtypeStruct((512, 256), "float32")
    build = compile_for("l4", wasteful, x, jax.ShapeDtypeStruct((), "int32"))
    assert build.copies_of(x)
    assert build.sorts
    assert not build.is_capturable


_IN_TURN = 2 * ["sliding_attention", "full_attention"]
_FEW_LAYERS = {
    "qwen3.5-0.8b": {"num_hidden_layers": 4},
    "qwen3.5-35b-a3b": {"num_hidden_layers": 4},
    "gpt-oss-20b": {"num_hidden_layers": 2},
    "gemma-4-26b-a4b": {"num_hidden_layers": 6},
    "gemma-4-e2b": {"num_hidden_layers": 4, "num_kv_shared_layers": 2, "layer_types": _IN_TURN},
}
_LAUNCHES = {"gpt-oss-20b": 13, "gemma-4-26b-a4b": 19, "gemma-4-e2b": 16}
if jax.__version_info__ < (0, 12):  # JAX 0.11.2 compiles the same layer to more launches.
    _LAUNCHES["gemma-4-26b-a4b"] = 21


@pytest.mark.slow
@needs_mosaic
@pytest.mark.parametrize(
    ("target", "shape"),
    [
        ("t4", "qwen3.5-0.8b"),
        ("l4", "qwen3.5-0.8b"),
        ("h100", "qwen3.5-35b-a3b"),
        ("l4", "gemma-4-e2b"),
        ("h100", "gemma-4-26b-a4b"),
        ("a100", "gpt-oss-20b"),
    ],
)
def test_decoding_with_states_shared_pages_or_sinks(target, shape):
    forward = Forward.compile(target, shape, 64, form=2, **_FEW_LAYERS[shape])
    assert not (forward.large_copies() or forward.build.sorts)
    assert forward.build.is_capturable and forward.build.temporary_bytes < forward.plan.temporaries
    assert not any(usage.spill_bytes for usage in forward.usage().values())
    assert ("delta_net" in forward.usage()) == ("qwen" in shape)
    if shape in _LAUNCHES:
        assert launches_between_layers(forward.build) <= _LAUNCHES[shape]
    if shape == "gpt-oss-20b":  # XLA's own kernels must not spill either.
        assert not any(forward.build.usage(name).spill_bytes for name in forward.build.ptx)


@pytest.mark.slow
@pytest.mark.parametrize("target", ["h100", "t4"])
def test_a_steered_step_with_embeddings_stays_lean(target, default_kernels):
    forward = Forward.compile(target, MODELS[target], 64, form=2, steers=True, num_hidden_layers=3)
    assert_lean(target, forward)
    assert not has_kernels(target) or launches_between_layers(forward.build) <= 15
