"""Lists the keywords of vLLM 0.36's `LLM` that jaxllm refuses or ignores.

For each of them, None means the default.
"""

import dataclasses
from typing import Any

_ONE_PROCESS = (
    "An engine is one process. Use data_parallel_size, tensor_parallel_size or jaxllm.ray_data."
)
_NO_WORKERS = "jaxllm has none of vLLM's workers. llm.model and update_weights() reach the weights."
_NO_CONNECTORS = "The KV cache stays inside the engine. Leave it unset."

# Ignoring these keywords would change a result. Each maps to the advice in its error, followed by
# the values that are accepted because they ask for nothing. The first of those is the default.
REFUSED: dict[str, tuple[Any, ...]] = {
    "enable_lora_embedding_modules": ("Merge such an adapter with PEFT.", False),
    "lora_dtype": ("Adapters run in the model's dtype.", "auto"),
    "lora_target_modules": ("An adapter applies to all its modules. Drop the other tensors.", None),
    "quantization_config": ("Pass quantization='int8', 'int4' or 'fp8'.", None),
    "kv_cache_dtype_skip_layers": ("All layers have the one kv_cache_dtype.", None, []),
    "pipeline_parallel_size": (_ONE_PROCESS, 1),
    "data_parallel_size_local": (_ONE_PROCESS, None, 1),
    "data_parallel_rank": (_ONE_PROCESS, None, 0),
    "nnodes": (_ONE_PROCESS, 1),
    "node_rank": (_ONE_PROCESS, 0),
    "device_ids": ("Set CUDA_VISIBLE_DEVICES, or pass a mesh.", None),
    "masked_token_ids": ("Use logit_bias.", None, []),
    "aux_output_config": ("Use enable_return_routed_experts, or hidden_states.", None, {}),
    "model_weights": ("Put the weights in the model's folder.", ""),
    "hf_config_path": ("Pass the changes as hf_overrides.", None),
    "config_format": ("The model needs a config.json.", "auto", "hf"),
    "model_class_overrides": ("Use ModelRegistry.register_model.", None, {}),
    "chat_template_config": ("Pass chat_template and default_chat_template_kwargs.", None, {}),
    "tokens_only": ("Pass skip_tokenizer_init=True.", False),
    "mm_encoder_only": ("The text model always runs.", False),
    "io_processor_plugin": ("vLLM's plugins do not run here.", None),
    "reasoning_parser_plugin": ("vLLM's plugins do not run here.", None, ""),
    "reasoning_config": ("Pass reasoning_parser.", None),
    "watermark_config": ("Outputs carry no watermark.", None),
    "diffusion_config": ("Only autoregressive models run.", None),
    "scheduler_cls": ("Use scheduling_policy and priorities.", None),
    "worker_cls": (_NO_WORKERS, "auto"),
    "worker_extension_cls": (_NO_WORKERS, ""),
    "weight_transfer_config": (_NO_WORKERS, None),
    "sleep_preserve_parameter_names": ("sleep(level=1) keeps every weight.", None, []),
    "kv_transfer_config": (_NO_CONNECTORS, None),
    "kv_events_config": (_NO_CONNECTORS, None),
}

# The ignored keywords default to None, except for these.
_SHOWN_DEFAULTS = {
    **dict.fromkeys(("enable_sleep_mode", "enforce_eager", "disable_custom_all_reduce"), False),
    **dict.fromkeys(("enable_extensible_kv_cache", "fully_sharded_loras"), False),
    "disable_async_output_proc": False,
    **{"enable_chunked_prefill": True, "model_impl": "auto", "cpu_offload_gb": 0, "swap_space": 0},
}
# These keywords change no result here, so any value is accepted. They are grouped by subject.
_IGNORED = {
    "kernels and compilation": """
        enforce_eager compilation_config attention_config model_impl device max_seq_len_to_capture
        cudagraph_capture_sizes max_cudagraph_capture_size optimization_level performance_mode
        ir_op_priority linear_backend kernel_config enable_flashinfer_autotune monokernel
        sparse_indexer_topk_backend use_fp64_gumbel lora_split_k_reduction specialize_active_lora
        max_lora_cls_labels additional_config enable_trace_replay disable_sliding_window
    """,
    "loading": """
        safetensors_load_strategy safetensors_prefetch_num_threads safetensors_prefetch_block_size
        max_parallel_loading_workers model_loader_extra_config ignore_patterns
        pt_load_map_location shuffle_safetensors_files allow_deprecated_quantization
        release_weight_page_cache model_share_config
    """,
    "scheduling": """
        enable_chunked_prefill disable_async_output_proc max_num_scheduled_tokens watermark
        long_prefill_token_threshold long_prefill_token_threshold_adaptive max_num_active_seqs
        max_num_queued_reqs max_num_queued_tokens scheduler_reserve_full_isl stream_interval
        prefill_schedule_interval cache_aware_admission_window cache_aware_admission_threshold
        async_scheduling_depth renderer_num_workers shutdown_timeout enable_prefill_hold
        prefill_hold_ttft_weight prefill_hold_max_wait
    """,
    "memory": """
        swap_space cpu_offload_gb cpu_offload_params offload_backend offload_group_size
        offload_num_in_group offload_prefetch_step offload_params enable_extensible_kv_cache
        prefix_caching_hash_algo prefix_cache_retention_interval prefix_match_unit
        kv_sharing_fast_prefill
        swa_bounded_replay kv_offloading_size kv_offloading_backend max_num_inflight_kv_loads
        max_async_kv_loads_per_step enable_sleep_mode sleep_mode_backend enable_cumem_allocator
        sleep_mode_offload_cudagraph enable_nccl_comm_suspend checkpoint_prepare_on_startup
    """,
    "processes and their communication": """
        distributed_executor_backend disable_custom_all_reduce fully_sharded_loras master_addr
        master_port distributed_timeout_seconds cpu_distributed_timeout_seconds numa_bind
        numa_bind_nodes numa_bind_cpus prefill_context_parallel_size decode_context_parallel_size
        dcp_comm_backend dcp_q_replicate dcp_kv_cache_interleave_size cp_kv_cache_interleave_size
        data_parallel_start_rank data_parallel_address data_parallel_rpc_port data_parallel_backend
        data_parallel_coordinator_startup_timeout_seconds data_parallel_hybrid_lb
        data_parallel_external_lb data_parallel_multi_port_external_lb dp_sync_interval
        disable_nccl_for_dp_synchronization enable_hc_sp enable_batch_sharded_sampling enable_dbo
        ubatch_size dbo_decode_token_threshold dbo_prefill_token_threshold dbo_schedule
        all2all_timeout_seconds
        pp_microbatch_min_tokens _api_process_count _api_process_rank enable_shm_tensor_arena
        ray_workers_use_nsight fault_tolerance_config enable_fault_tolerance watchdog_config
        fail_on_environ_validation
    """,
    "experts and recurrent layers": """
        enable_expert_parallel enable_ep_weight_filter moe_backend all2all_backend enable_eplb
        eplb_config enable_elastic_ep elastic_ep_max_dp_size expert_placement_strategy
        enable_mixed_moe_lora_format enable_moe_shared_loras engram_config
        mamba_config mamba_cache_dtype mamba_ssm_cache_dtype mamba_block_size mamba_backend
        mamba_ssu_algorithm mamba_prefill_backend mamba_cache_philox_rounds use_replayssm
        enable_mamba_shared_prefix_checkpoint enable_mamba_cache_stochastic_rounding
        replayssm_buffer_len gdn_prefill_backend kda_prefill_backend kda_decode_backend
    """,
    "how pictures are cached and encoded, and audio and video": """
        mm_processor_cache_gb mm_processor_cache_type mm_processor_device mm_hasher_algorithm
        mm_shm_cache_max_object_size_mb mm_shm_cache_buffer_name mm_encoder_tp_mode
        mm_encoder_attn_backend mm_encoder_attn_dtype mm_encoder_fp8_scale_path
        mm_encoder_fp8_scale_save_path mm_encoder_fp8_scale_save_margin skip_mm_profiling
        video_pruning_rate video_pruning_method mm_tensor_ipc mm_ipc_gpu_memory_gb
        mm_device_do_normalize default_mm_loras enable_tower_connector_lora encoder_cache_size
        disable_chunked_mm_input enable_mm_processor_stats ec_events_config ec_transfer_config
        ec_manager_config mm_encoder_fp8_scale_save_every_wrap
    """,
    "logs and metrics": """
        aggregate_engine_logging show_hidden_metrics_for_version collect_detailed_traces
        kv_cache_metrics kv_cache_metrics_sample custom_histogram_buckets cudagraph_metrics
        enable_layerwise_nvtx_tracing enable_mfu_metrics enable_logging_iteration_details
        jit_monitor_mode jit_monitor_verbose profiler_config logging_config
        per_request_spec_decode_metrics
    """,
}
IGNORED = tuple(name for names in _IGNORED.values() for name in names.split())

DEFAULTS = {name: _SHOWN_DEFAULTS.get(name) for name in IGNORED} | {
    name: neutral for name, (_, neutral, *_) in REFUSED.items()
}

# `EngineArgs` inherits a field for each keyword, so that a misspelt one is still a TypeError.
VllmKeywords: Any = dataclasses.make_dataclass(
    "VllmKeywords",
    [(name, Any, dataclasses.field(default=value, repr=False)) for name, value in DEFAULTS.items()],
    kw_only=True,
)
