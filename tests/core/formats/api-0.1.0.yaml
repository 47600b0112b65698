# What programs may rely on, as printed by tests/support/api_surface.py. In later releases:
#   signatures  keep these parameters, and may gain some that have defaults
#   exactly     stay as they are
#   at_least    may grow
#   at_most     may shrink
signatures:
  oprkit.Add.Param: []
  oprkit.Add.deduce: [param, layouts, output_dtypes]
  oprkit.Algorithm.configs: [self, args]
  oprkit.Algorithm.get_attribute: [self, args]
  oprkit.Algorithm.get_subopr_list: [self, args]
  oprkit.Algorithm.get_workspace_bundle: [self, args]
  oprkit.Algorithm.is_available: [self, args]
  oprkit.Algorithm.is_supported: [self, handle]
  oprkit.Algorithm.prepare: [self, args, config]
  oprkit.Algorithm.preprocess: [self, args, constants, stream]
  oprkit.AlgorithmInfo.__init__: [self, name, attribute, workspace_in_bytes, config, parts]
  oprkit.Args.__init__: [self, handle, operator, param, layouts, config=None, parts=(), pin=None]
  oprkit.AttnSoftmax.Param: ['*', scale=None, causal=False, alignment=Alignment.BOTTOM_RIGHT, window_left=-1, window_right=-1,
    softcap=0.0, bias_type=BiasType.POST_SCALE_BIAS, queries_before=0, queries_after=0, appended_keys=0, dropout_prob=0.0,
    sequences_before=0]
  oprkit.AttnSoftmax.check_values: [param, tensors]
  oprkit.AttnSoftmax.deduce: [param, layouts, output_dtypes]
  oprkit.AttnSoftmax.sequences: [param, layouts]
  oprkit.AttnSoftmaxBackward.Param: ['*', scale=None, causal=False, alignment=Alignment.BOTTOM_RIGHT, window_left=-1, window_right=-1,
    softcap=0.0, bias_type=BiasType.POST_SCALE_BIAS, queries_before=0, queries_after=0, appended_keys=0, dropout_prob=0.0,
    sequences_before=0]
  oprkit.AttnSoftmaxBackward.check_values: [param, tensors]
  oprkit.AttnSoftmaxBackward.deduce: [param, layouts, output_dtypes]
  oprkit.AttnWeights.Param: ['*', scale=None, causal=False, alignment=Alignment.BOTTOM_RIGHT, window_left=-1, window_right=-1,
    softcap=0.0, bias_type=BiasType.POST_SCALE_BIAS, dropout_prob=0.0, seed=0, max_seqlen_q=None, max_seqlen_k=None, need_dbias=False]
  oprkit.AttnWeights.check_values: [param, tensors]
  oprkit.AttnWeights.deduce: [param, layouts, output_dtypes]
  oprkit.AttnWeights.sample_values: [param, layouts]
  oprkit.ComposedAlgorithm.compose: [self, args, recipe]
  oprkit.ComposedAlgorithm.get_subopr_list: [self, args]
  oprkit.ComposedAlgorithm.get_workspace_bundle: [self, args]
  oprkit.ComposedAlgorithm.prepare: [self, args, config]
  oprkit.ConvBiasForward.Param: [nonline_mode=NonlineMode.IDENTITY, mode=ConvMode.CROSS_CORRELATION, sparse=Sparse.DENSE,
    format=Format.NCHW, pad_h=0, pad_w=0, stride_h=1, stride_w=1, dilate_h=1, dilate_w=1, compute_mode=ComputeMode.DEFAULT]
  oprkit.ConvBiasForward.check_values: [param, tensors]
  oprkit.ConvBiasForward.constant_inputs: [param, layouts]
  oprkit.ConvBiasForward.deduce: [param, layouts, output_dtypes]
  oprkit.ConvBiasForward.sample_values: [param, layouts]
  oprkit.CudaHandle.__init__: [self, device, stream=None]
  oprkit.CudaHandle.activate: [self]
  oprkit.CudaHandle.clear: [self, tensor]
  oprkit.CudaHandle.load_kernel: [self, path, entry, '**constants']
  oprkit.CudaHandle.stream_state: [self, stream]
  oprkit.CudaHandle.synchronize: [self]
  oprkit.DType.__init__: [self, name, storage, scale=None]
  oprkit.DecodeAttn.Param: ['*', sink_tokens=0, cyclic=False, rotary_interleaved=False, causal=True, window_left=-1, scale=None,
    softcap=0.0]
  oprkit.DecodeAttn.check_values: [param, tensors]
  oprkit.DecodeAttn.deduce: [param, layouts, output_dtypes]
  oprkit.DecodeAttn.may_share_memory: [layouts]
  oprkit.DecodeAttn.sample_values: [param, layouts]
  oprkit.DecodeAttn.updated_inputs: [layouts]
  oprkit.Device.__new__: [_cls, kind, ordinal=0]
  oprkit.DropoutBackward.Param: [drop_prob=0.0, seed=0, first_plane=0]
  oprkit.DropoutBackward.deduce: [param, layouts, output_dtypes]
  oprkit.DropoutForward.Param: [drop_prob=0.0, seed=0, first_plane=0]
  oprkit.DropoutForward.deduce: [param, layouts, output_dtypes]
  oprkit.DropoutForward.with_prologue: [args, bind]
  oprkit.ExecutionPolicy.__init__: [self, algo=None, sub_policy=None, config=None]
  oprkit.Explanation.__init__: [self, problem, findings, pinned, tuned=False]
  oprkit.Fill.Param: [value=0.0]
  oprkit.Fill.deduce: [param, layouts, output_dtypes]
  oprkit.Finding.__init__: [self, name, info, reason, chosen, microseconds=None]
  oprkit.FusedAttnBackward.Param: ['*', scale=None, causal=False, alignment=Alignment.BOTTOM_RIGHT, window_left=-1, window_right=-1,
    softcap=0.0, bias_type=BiasType.POST_SCALE_BIAS, dropout_prob=0.0, seed=0, max_seqlen_q=None, max_seqlen_k=None, need_dbias=False]
  oprkit.FusedAttnBackward.check_values: [param, tensors]
  oprkit.FusedAttnBackward.deduce: [param, layouts, output_dtypes]
  oprkit.FusedAttnBackward.sample_values: [param, layouts]
  oprkit.FusedAttnForward.Param: ['*', scale=None, causal=False, alignment=Alignment.BOTTOM_RIGHT, window_left=-1, window_right=-1,
    softcap=0.0, bias_type=BiasType.POST_SCALE_BIAS, dropout_prob=0.0, seed=0, max_seqlen_q=None, max_seqlen_k=None, need_dbias=False]
  oprkit.FusedAttnForward.check_values: [param, tensors]
  oprkit.FusedAttnForward.deduce: [param, layouts, output_dtypes]
  oprkit.FusedAttnForward.sample_values: [param, layouts]
  oprkit.FusedAttnForward.with_prologue: [args, bind]
  oprkit.Gpu.__init__: [self, name, sm, sm_count, shared_bytes, l2_bytes]
  oprkit.Handle.__init__: [self, device, stream=None]
  oprkit.Handle.activate: [self]
  oprkit.Handle.alloc_workspace: [self, size_in_bytes]
  oprkit.Handle.allocate: [self, layout, stream, arrays]
  oprkit.Handle.clear: [self, tensor]
  oprkit.Handle.create_operator: [self, operator, /, param=None, '**fields']
  oprkit.Handle.empty: [self, layout]
  oprkit.Handle.launch_stream: [self, stream, arrays]
  oprkit.Handle.require_local: [self, name, tensor]
  oprkit.Handle.resource: [self, key, make]
  oprkit.Handle.synchronize: [self]
  oprkit.Handle.tensor: [self, array, dtype=None]
  oprkit.Handle.view: [self, name, array, stream=None]
  oprkit.KVCacheAppend.Param: ['*', sink_tokens=0, cyclic=False, rotary_interleaved=False]
  oprkit.KVCacheAppend.check_values: [param, tensors]
  oprkit.KVCacheAppend.deduce: [param, layouts, output_dtypes]
  oprkit.KVCacheAppend.may_share_memory: [layouts]
  oprkit.KVCacheAppend.updated_inputs: [layouts]
  oprkit.KVCacheRead.Param: ['*', sink_tokens=0, cyclic=False, rotary_interleaved=False, causal=True, window_left=-1, appended=False]
  oprkit.KVCacheRead.check_values: [param, tensors]
  oprkit.KVCacheRead.deduce: [param, layouts, output_dtypes]
  oprkit.KVCacheRead.window: [param, layouts]
  oprkit.Kernel.__init__: [self, path, entry, arch, declarations, ordinal]
  oprkit.Kernel.bind: [self, grid, block, /, '*', shared_bytes=0, stream_state=None, starts_early=False, '**fields']
  oprkit.MatrixMul.Param: []
  oprkit.MatrixMul.deduce: [param, layouts, output_dtypes]
  oprkit.MultiHeadAttnBackward.Param: ['*', num_heads=1, embedding_size=0, k_size=0, v_size=0, qproj_size=0, kproj_size=0,
    vproj_size=0, oproj_size=0, qbias=False, kbias=False, vbias=False, obias=False, sm_scaler=1.0, input_order=0, attn_mask_type=AttnMaskType.NO_MASK,
    tensor_combination_type=TensorCombinationType.NONE, add_zero_attn=False, need_weights=False, reslink=False, training=True,
    seed=0, attn_prob=0.0, out_prob=0.0]
  oprkit.MultiHeadAttnBackward.check_values: [param, tensors]
  oprkit.MultiHeadAttnBackward.deduce: [param, layouts, output_dtypes]
  oprkit.MultiHeadAttnBackward.sample_values: [param, layouts]
  oprkit.MultiHeadAttnForward.Param: ['*', num_heads=1, embedding_size=0, k_size=0, v_size=0, qproj_size=0, kproj_size=0,
    vproj_size=0, oproj_size=0, qbias=False, kbias=False, vbias=False, obias=False, sm_scaler=1.0, input_order=0, attn_mask_type=AttnMaskType.NO_MASK,
    tensor_combination_type=TensorCombinationType.NONE, add_zero_attn=False, need_weights=False, reslink=False, training=True,
    seed=0, attn_prob=0.0, out_prob=0.0]
  oprkit.MultiHeadAttnForward.check_values: [param, tensors]
  oprkit.MultiHeadAttnForward.deduce: [param, layouts, output_dtypes]
  oprkit.MultiHeadAttnForward.get_mask_reservespace_in_bytes: [self, /, '*positional', '**keywords']
  oprkit.MultiHeadAttnForward.get_othr_reservespace_in_bytes: [self, /, '*positional', '**keywords']
  oprkit.MultiHeadAttnForward.sample_values: [param, layouts]
  oprkit.MultiHeadAttnForward.with_prologue: [args, bind]
  oprkit.Operator.__call__: [self, /, '*positional', stream=None, '**keywords']
  oprkit.Operator.__init__: [self, handle, param=None, /, '**fields']
  oprkit.Operator.check_values: [param, tensors]
  oprkit.Operator.constant_inputs: [param, layouts]
  oprkit.Operator.deduce: [param, layouts, output_dtypes]
  oprkit.Operator.deduce_layout: [self, /, '*positional', '**keywords']
  oprkit.Operator.exec: [self, /, '*positional', stream=None, '**keywords']
  oprkit.Operator.explain: [self, /, '*positional', '**keywords']
  oprkit.Operator.get_algorithm_info_heuristic: [self, /, '*positional', workspace_limit_in_bytes=None, positive_attr=None,
    negative_attr=None, '**keywords']
  oprkit.Operator.get_all_algorithms_info: [self, /, '*positional', '**keywords']
  oprkit.Operator.get_reservespace: [self, /, '*positional', '**keywords']
  oprkit.Operator.get_workspace_in_bytes: [self, /, '*positional', '**keywords']
  oprkit.Operator.make_args: [handle, param, given, pinned=None]
  oprkit.Operator.may_share_memory: [layouts]
  oprkit.Operator.name_arguments: [positional, keywords, with_workspace=False]
  oprkit.Operator.plan: [self, /, '*positional', '**keywords']
  oprkit.Operator.sample_values: [param, layouts]
  oprkit.Operator.tune: [self, /, '*positional', workspace_limit_in_bytes=None, positive_attr=None, negative_attr=None, algorithms=None,
    remember=True, '**keywords']
  oprkit.Operator.updated_inputs: [layouts]
  oprkit.Operator.view_arguments: [handle, given, stream]
  oprkit.Operator.with_prologue: [args, bind]
  oprkit.PageScatter.Param: []
  oprkit.PageScatter.check_values: [param, tensors]
  oprkit.PageScatter.deduce: [param, layouts, output_dtypes]
  oprkit.PageScatter.sequences: [layouts]
  oprkit.Param.__init__: [self]
  oprkit.Param.changed_fields: [self]
  oprkit.Param.check: [self]
  oprkit.Param.fields_of: [self, base]
  oprkit.Param.require_probability: [self, names]
  oprkit.Param.require_range: [self, names, low, high=2147483647]
  oprkit.Plan.__init__: [self, algorithm, workspace_in_bytes, attribute, config, _choice, _own_tensors]
  oprkit.Plan.bind: [self, /, '*positional', stream=None, '**keywords']
  oprkit.Plan.preprocess: [self, /, '*positional', stream=None, '**keywords']
  oprkit.PreprocessedFilter.__init__: [self, policy, param, layouts, _data, _identity=<factory>]
  oprkit.QuantizedF8: [scale]
  oprkit.QuantizedS8: [scale]
  oprkit.QuantizedS32: [scale]
  oprkit.Recipe.__init__: [self, args]
  oprkit.Recipe.call: [self, role, operator, param=None, algorithm=None, /, '**tensors']
  oprkit.Recipe.run_now: [self, tensors, stream]
  oprkit.Recipe.scratch: [self, shape, dtype]
  oprkit.ReduceSum.Param: []
  oprkit.ReduceSum.deduce: [param, layouts, output_dtypes]
  oprkit.Relayout.Param: []
  oprkit.Relayout.deduce: [param, layouts, output_dtypes]
  oprkit.RelayoutFormat.Param: [mode, oc=0, group=1]
  oprkit.RelayoutFormat.deduce: [param, layouts, output_dtypes]
  oprkit.SequenceGather.Param: [max_seqlen=None, repeat_heads=1]
  oprkit.SequenceGather.check_values: [param, tensors]
  oprkit.SequenceGather.deduce: [param, layouts, output_dtypes]
  oprkit.SequenceGather.sequences: [param, layouts]
  oprkit.SequenceScatter.Param: []
  oprkit.SequenceScatter.check_values: [param, tensors]
  oprkit.SequenceScatter.deduce: [param, layouts, output_dtypes]
  oprkit.SequenceScatter.sequences: [layouts]
  oprkit.SoftmaxBackward.Param: [axis=-1]
  oprkit.SoftmaxBackward.deduce: [param, layouts, output_dtypes]
  oprkit.SoftmaxForward.Param: [axis=-1]
  oprkit.SoftmaxForward.deduce: [param, layouts, output_dtypes]
  oprkit.Step.__call__: [self, stream=None]
  oprkit.Step.__init__: [self, args, tensors, launch, stream, follows_torch]
  oprkit.SubOperator.__init__: [self, role, args, algorithm=None]
  oprkit.Tensor.__init__: [self, ptr, layout, device, owner=None, readonly=False, home_stream=None]
  oprkit.Tensor.broadcast_to: [self, shape]
  oprkit.Tensor.from_pointer: [ptr, layout, device, owner=None]
  oprkit.Tensor.numpy: [self]
  oprkit.Tensor.overlaps: [self, other]
  oprkit.Tensor.permute: [self, '*axes']
  oprkit.Tensor.reshape: [self, '*shape']
  oprkit.Tensor.view: [self, layout, byte_offset=0]
  oprkit.TensorLayout.__init__: [self, shape, dtype, strides=None, alignment=256]
  oprkit.TensorLayout.broadcast_to: [self, shape]
  oprkit.TensorLayout.broadcasts_to: [self, shape]
  oprkit.TensorLayout.has_aligned_rows: [self, alignment]
  oprkit.TensorLayout.is_contiguous: [self]
  oprkit.TensorLayout.may_overlap_itself: [self]
  oprkit.TensorLayout.permute: [self, '*axes']
  oprkit.TensorLayout.reshape: [self, '*shape']
  oprkit.TensorLayout.try_reshape: [self, '*shape']
  oprkit.Trial.__init__: [self, label, policy, workspace_in_bytes, microseconds, rejection=None]
  oprkit.Tuning.__init__: [self, problem, trials, heuristic]
  oprkit.TuningCache.__init__: [self, path=None]
  oprkit.TuningCache.clear: [self]
  oprkit.TuningCache.export_to: [self, path]
  oprkit.TuningCache.import_from: [self, path]
  oprkit.TuningCache.records: [self]
  oprkit.TuningRecord.__new__: [_cls, device, operator, problem, scope, versions, trials]
  oprkit.Unavailable.__init__: [self, reason]
  oprkit.WorkspaceBundle.__init__: [self, buffer, sizes, align=512]
  oprkit.WorkspaceBundle.carve: [self, buffer]
  oprkit.WorkspaceBundle.get: [self, index]
  oprkit.WorkspaceBundle.get_size: [self, index]
  oprkit.WorkspaceBundle.get_tensor: [self, index, layout]
  oprkit.WorkspaceBundle.get_workspace: [self, index]
  oprkit.WorkspaceBundle.nr_workspace: [self]
  oprkit.WorkspaceBundle.ptr: [self]
  oprkit.WorkspaceBundle.set: [self, buffer]
  oprkit.WorkspaceBundle.total_size_in_bytes: [self]
  oprkit.create_handle: [device=None, '*', stream=None]
  oprkit.register_algorithm: [operator, '*', device, priority=0]
  oprkit.register_operator: [operator]
  oprkit.split_qkv: [buffer, layout, batch=None, seqlen=None, heads=None, head_size=None]
  oprkit.functional.attention: [q, k, v, bias=None, '*', scale=None, causal=False, alignment=Alignment.BOTTOM_RIGHT, window_left=-1,
    window_right=-1, softcap=0.0, bias_type=BiasType.POST_SCALE_BIAS, dropout_prob=0.0, seed=0, rng_state=None, seqlens_q=None,
    seqlens_k=None, cu_seqlens_q=None, cu_seqlens_k=None, max_seqlen_q=None, max_seqlen_k=None, page_table=None, alibi_slopes=None,
    sinks=None, k_scale=None, v_scale=None, return_lse=False]
  oprkit.functional.conv_bias: [src, filter, bias=None, z=None, '*', stride=1, padding=0, dilation=1, format=Format.NCHW,
    sparse=Sparse.DENSE, mode=ConvMode.CROSS_CORRELATION, nonline_mode=NonlineMode.IDENTITY, src_scale=None, filter_scale=None,
    z_scale=None, dst_scale=None]
  oprkit.functional.decode_attention: [q, k_cache, v_cache, cache_seqlens, k=None, v=None, '*', page_table=None, v_page_table=None,
    q_bias=None, k_bias=None, v_bias=None, rotary_cos=None, rotary_sin=None, rotary_interleaved=False, alibi_slopes=None,
    bias=None, sinks=None, cache_indirection=None, scale=None, causal=True, window_left=-1, sink_tokens=0, cyclic=False, softcap=0.0,
    k_scale=None, v_scale=None, return_lse=False]
  oprkit.functional.multi_head_attention: [queries, keys=None, values=None, qkvo_weight_bias=None, attn_mask=None, bias_k=None,
    bias_v=None, '*', param=None, training=False, rng_state=None, '**fields']
  oprkit.functional.relayout: [src, mode, '*', oc=0, group=1]
  oprkit.functional.run: [operator, /, '*inputs', '**keywords']
  oprkit.functional.shared_handle: [device]
  oprkit.torch.MultiheadAttention.forward: [self, query, key, value, key_padding_mask=None, need_weights=True, attn_mask=None,
    average_attn_weights=True, is_causal=False]
  oprkit.torch.attention: [q, k, v, bias=None, '*', scale=None, causal=False, alignment='BOTTOM_RIGHT', window_left=-1, window_right=-1,
    softcap=0.0, dropout_prob=0.0, rng_state=None, seqlens_q=None, seqlens_k=None, cu_seqlens_q=None, cu_seqlens_k=None, max_seqlen_q=None,
    max_seqlen_k=None, page_table=None, alibi_slopes=None, sinks=None, deterministic=False, return_lse=False]
  oprkit.torch.attention_weights: [q, k, bias=None, '*', scale=None, causal=False, alignment='BOTTOM_RIGHT', window_left=-1,
    window_right=-1, softcap=0.0, dropout_prob=0.0, rng_state=None, seqlens_k=None, sinks=None]
  oprkit.torch.conv_bias: [src, filter, bias=None, z=None, '*', stride=1, padding=0, dilation=1, format='NCHW', sparse='DENSE',
    mode='CROSS_CORRELATION', nonline_mode='IDENTITY', src_scale=None, filter_scale=None, z_scale=None, dst_scale=None]
  oprkit.torch.decode_attention: [q, k_cache, v_cache, cache_seqlens, k=None, v=None, '*', page_table=None, v_page_table=None,
    q_bias=None, k_bias=None, v_bias=None, rotary_cos=None, rotary_sin=None, rotary_interleaved=False, alibi_slopes=None,
    bias=None, sinks=None, cache_indirection=None, scale=None, causal=True, window_left=-1, sink_tokens=0, cyclic=False, softcap=0.0,
    k_scale=None, v_scale=None, return_lse=False]
  oprkit.torch.multi_head_attention: [queries, keys=None, values=None, qkvo_weight_bias=None, attn_mask=None, bias_k=None,
    bias_v=None, '*', param]
  oprkit.torch.register_with_transformers: [name='oprkit']
  oprkit.torch.scaled_dot_product_attention: [query, key, value, attn_mask=None, dropout_p=0.0, is_causal=False, '*', scale=None,
    enable_gqa=False]
  oprkit.torch.sequence_parallel_attention: [q, k, v, bias=None, '*', group=None, shard_lengths=None, '**options']
  oprkit.torch.flash_attn.flash_attn_func: [q, k, v, dropout_p=0.0, softmax_scale=None, causal=False, 'window_size=(-1, -1)',
    softcap=0.0, alibi_slopes=None, deterministic=False, return_attn_probs=False]
  oprkit.torch.flash_attn.flash_attn_kvpacked_func: [q, kv, dropout_p=0.0, softmax_scale=None, causal=False, 'window_size=(-1,
      -1)', softcap=0.0, alibi_slopes=None, deterministic=False, return_attn_probs=False]
  oprkit.torch.flash_attn.flash_attn_qkvpacked_func: [qkv, dropout_p=0.0, softmax_scale=None, causal=False, 'window_size=(-1,
      -1)', softcap=0.0, alibi_slopes=None, deterministic=False, return_attn_probs=False]
  oprkit.torch.flash_attn.flash_attn_varlen_func: [q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, dropout_p=0.0,
    softmax_scale=None, causal=False, 'window_size=(-1, -1)', softcap=0.0, alibi_slopes=None, deterministic=False, return_attn_probs=False,
    block_table=None]
  oprkit.torch.flash_attn.flash_attn_varlen_kvpacked_func: [q, kv, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k,
    dropout_p=0.0, softmax_scale=None, causal=False, 'window_size=(-1, -1)', softcap=0.0, alibi_slopes=None, deterministic=False,
    return_attn_probs=False]
  oprkit.torch.flash_attn.flash_attn_varlen_qkvpacked_func: [qkv, cu_seqlens, max_seqlen, dropout_p=0.0, softmax_scale=None,
    causal=False, 'window_size=(-1, -1)', softcap=0.0, alibi_slopes=None, deterministic=False, return_attn_probs=False]
  oprkit.torch.flash_attn.flash_attn_with_kvcache: [q, k_cache, v_cache, k=None, v=None, rotary_cos=None, rotary_sin=None,
    cache_seqlens=None, cache_batch_idx=None, cache_leftpad=None, block_table=None, softmax_scale=None, causal=False, 'window_size=(-1,
      -1)', softcap=0.0, rotary_interleaved=True, alibi_slopes=None, num_splits=0, return_softmax_lse=False]
  oprkit.testing.Case.__init__: [self, operator, name, param, tensors, available=(), unavailable=<factory>, refused=None,
    tolerance=None, 'devices=(''cpu'', ''cuda'')']
  oprkit.testing.Case.arguments: [self]
  oprkit.testing.Case.layouts: [self]
  oprkit.testing.Case.stated_inputs: [self]
  oprkit.testing.Checker.__init__: [self, handle, operator, param=None, /, '*', tolerance=None, '**fields']
  oprkit.testing.Checker.check: [self, algorithm=None, /, '**arguments']
  oprkit.testing.OfflineHandle.__init__: [self, target='sm_90']
  oprkit.testing.OfflineHandle.activate: [self]
  oprkit.testing.OfflineHandle.load_kernel: [self, path, entry, '**constants']
  oprkit.testing.OfflineHandle.synchronize: [self]
  oprkit.testing.generate_tests: [path=<opr_specs.yaml>, algorithms=None]
  oprkit.testing.load_specs: [path=<opr_specs.yaml>]
  oprkit::attention: [Tensor q, Tensor k, Tensor v, 'Tensor? bias', 'Tensor? seqlens_q', 'Tensor? seqlens_k', 'Tensor? cu_seqlens_q',
    'Tensor? cu_seqlens_k', 'Tensor? page_table', 'Tensor? alibi_slopes', 'Tensor? sinks', 'Tensor? rng_state', 'float? scale',
    bool causal, str alignment, int window_left, int window_right, float softcap, float dropout_prob, 'SymInt? max_seqlen_q',
    'SymInt? max_seqlen_k', bool deterministic]
  oprkit::attention_backward: [Tensor diff, 'Tensor? dlse', Tensor out, Tensor lse, 'bool[] wanted', Tensor q, Tensor k, Tensor
      v, 'Tensor? bias', 'Tensor? seqlens_q', 'Tensor? seqlens_k', 'Tensor? cu_seqlens_q', 'Tensor? cu_seqlens_k', 'Tensor?
      page_table', 'Tensor? alibi_slopes', 'Tensor? sinks', 'Tensor? rng_state', 'float? scale', bool causal, str alignment,
    int window_left, int window_right, float softcap, float dropout_prob, 'SymInt? max_seqlen_q', 'SymInt? max_seqlen_k',
    bool deterministic]
  oprkit::attention_weights: [Tensor q, Tensor k, 'Tensor? bias', 'Tensor? sinks', 'Tensor? seqlens_k', 'Tensor? rng_state',
    float scale, bool causal, str alignment, SymInt window_left, SymInt window_right, float softcap, float dropout_prob]
  oprkit::conv_bias: [Tensor src, Tensor filter, 'Tensor? bias', 'Tensor? z', 'Tensor? channel_scales', 'SymInt[] stride',
    'SymInt[] padding', 'SymInt[] dilation', str format, str sparse, str mode, str nonline_mode, 'float? src_scale', 'float?
      filter_scale', 'float? z_scale', 'float? dst_scale']
  oprkit::decode_attention: [Tensor q, Tensor(a!) k_cache, Tensor(b!) v_cache, Tensor cache_seqlens, 'Tensor? k', 'Tensor?
      v', 'Tensor? page_table', 'Tensor? v_page_table', 'Tensor? q_bias', 'Tensor? k_bias', 'Tensor? v_bias', 'Tensor? rotary_cos',
    'Tensor? rotary_sin', 'Tensor? alibi_slopes', 'Tensor? bias', 'Tensor? sinks', 'Tensor? cache_indirection', 'float? scale',
    bool causal, int window_left, int sink_tokens, bool cyclic, float softcap, bool rotary_interleaved, 'float? k_scale',
    'float? v_scale']
  oprkit::multi_head_attention: [Tensor queries, 'Tensor? keys', 'Tensor? values', 'Tensor? qkvo_weight_bias', 'Tensor? attn_mask',
    'Tensor? bias_k', 'Tensor? bias_v', 'Tensor? rng_state', str param]
  oprkit::multi_head_attention_backward: [Tensor diff, 'Tensor? queries', 'Tensor? keys', 'Tensor? values', 'Tensor? qkvo_weight_bias',
    'Tensor? attn_mask', 'Tensor? mask_reservespace', 'Tensor? othr_reservespace', str param]
  $ oprkit: []
  $ oprkit demo: []
  $ oprkit info: []
  $ oprkit list: [operator=None]
  $ oprkit explain: ['*problem']
  $ oprkit tune: ['*problem']
  $ oprkit bench: ['*problem']
  $ oprkit check: [file=None]
  $ oprkit cache: []
  $ oprkit cache show: []
  $ oprkit cache clear: []
  $ oprkit cache export: [file]
  $ oprkit cache import: [file]
exactly:
  oprkit.Add.inputs: [a, b]
  oprkit.Add.outputs: [dst]
  oprkit.Alignment.BOTTOM_RIGHT: 0
  oprkit.Alignment.TOP_LEFT: 1
  oprkit.AttnMaskType.NO_MASK: 0
  oprkit.AttnMaskType.DEFAULT_MASK: 1
  oprkit.AttnMaskType.CUDNN_STYLE_MASK: 2
  oprkit.AttnMaskType.USER_DEFINED_MASK: 3
  oprkit.AttnSoftmax.inputs: [scores, bias, seqlens_q, seqlens_k, cu_seqlens_q, cu_seqlens_k, alibi_slopes, sinks]
  oprkit.AttnSoftmax.outputs: [weights, lse]
  oprkit.AttnSoftmaxBackward.inputs: [diff, scores, bias, seqlens_q, seqlens_k, cu_seqlens_q, cu_seqlens_k, alibi_slopes,
    sinks]
  oprkit.AttnSoftmaxBackward.outputs: [dscores, weights, dbias, dsinks]
  oprkit.AttnWeights.inputs: [q, k, bias, seqlens_q, seqlens_k, alibi_slopes, sinks, rng_state]
  oprkit.AttnWeights.outputs: [weights]
  oprkit.Attribute.DEFAULT: 0
  oprkit.Attribute.REPRODUCIBLE: 1
  oprkit.Attribute.NAIVE: 2
  oprkit.Attribute.USABLE_DEPEND_ON_SHAPE: 4
  oprkit.Attribute.ACCURACY_DEPEND_ON_BATCH: 8
  oprkit.Attribute.EXACT: 16
  oprkit.BiasType.PRE_SCALE_BIAS: 1
  oprkit.BiasType.POST_SCALE_BIAS: 2
  oprkit.ComputeMode.DEFAULT: 0
  oprkit.ComputeMode.FLOAT32: 1
  oprkit.ConvBiasForward.inputs: [src, filter, bias, z]
  oprkit.ConvBiasForward.outputs: [dst]
  oprkit.ConvMode.CROSS_CORRELATION: 0
  oprkit.ConvMode.CONVOLUTION: 1
  oprkit.DecodeAttn.inputs: [q, k_cache, v_cache, cache_seqlens, k, v, page_table, v_page_table, q_bias, k_bias, v_bias, rotary_cos,
    rotary_sin, alibi_slopes, bias, sinks, cache_indirection]
  oprkit.DecodeAttn.outputs: [out, lse]
  oprkit.Device fields: [kind, ordinal]
  oprkit.DropoutBackward.inputs: [diff, reservespace]
  oprkit.DropoutBackward.outputs: [grad]
  oprkit.DropoutForward.inputs: [src]
  oprkit.DropoutForward.outputs: [dst, reservespace]
  oprkit.Fill.inputs: []
  oprkit.Fill.outputs: [dst]
  oprkit.Format.NCHW: 0
  oprkit.Format.NHWC: 1
  oprkit.Format.NCHW4: 3
  oprkit.Format.NCHW32: 5
  oprkit.Format.CHWN4: 15
  oprkit.FusedAttnBackward.inputs: [diff, q, k, v, bias, seqlens_q, seqlens_k, cu_seqlens_q, cu_seqlens_k, page_table, alibi_slopes,
    sinks, rng_state, out, lse, reservespace]
  oprkit.FusedAttnBackward.outputs: [dq, dk, dv, dbias, dsinks]
  oprkit.FusedAttnForward.inputs: [q, k, v, bias, seqlens_q, seqlens_k, cu_seqlens_q, cu_seqlens_k, page_table, alibi_slopes,
    sinks, rng_state]
  oprkit.FusedAttnForward.outputs: [out, lse, reservespace]
  oprkit.KVCacheAppend.inputs: [q, k_cache, v_cache, cache_seqlens, k, v, page_table, v_page_table, q_bias, k_bias, v_bias,
    rotary_cos, rotary_sin, seqlens, cu_seqlens]
  oprkit.KVCacheAppend.outputs: [out, seqlens_k]
  oprkit.KVCacheRead.inputs: [q, k_cache, v_cache, cache_seqlens, page_table, v_page_table, alibi_slopes, bias, cache_indirection]
  oprkit.KVCacheRead.outputs: [k, v, mask]
  oprkit.MHALayout.NOT_INTERLEAVED: 0
  oprkit.MHALayout.QKV_INTERLEAVED: 1
  oprkit.MHALayout.KV_INTERLEAVED: 2
  oprkit.MHALayout.SBH_INTERLEAVED: 3
  oprkit.MatrixMul.inputs: [a, b]
  oprkit.MatrixMul.outputs: [c]
  oprkit.MultiHeadAttnBackward.inputs: [diff, queries, keys, values, qkvo_weight_bias, attn_mask, attn_weight, mask_reservespace,
    othr_reservespace]
  oprkit.MultiHeadAttnBackward.outputs: [dqueries, dkeys, dvalues, dqkvo_weight_bias, dbias_k, dbias_v]
  oprkit.MultiHeadAttnForward.inputs: [queries, keys, values, qkvo_weight_bias, attn_mask, bias_k, bias_v]
  oprkit.MultiHeadAttnForward.outputs: [out, attn_weight, mask_reservespace, othr_reservespace]
  oprkit.NonlineMode.IDENTITY: 0
  oprkit.NonlineMode.RELU: 1
  oprkit.NonlineMode.SIGMOID: 2
  oprkit.NonlineMode.H_SWISH: 3
  oprkit.PageScatter.inputs: [src, seqlens, page_table]
  oprkit.PageScatter.outputs: [dst]
  oprkit.ReduceSum.inputs: [src]
  oprkit.ReduceSum.outputs: [dst]
  oprkit.Relayout.inputs: [src]
  oprkit.Relayout.outputs: [dst]
  oprkit.RelayoutFormat.inputs: [src]
  oprkit.RelayoutFormat.outputs: [dst]
  oprkit.RelayoutMode.NCHW4_CHWN4: 15
  oprkit.RelayoutMode.CHWN4_NCHW4: 16
  oprkit.RelayoutMode.NCHW_NCHW4: 24
  oprkit.RelayoutMode.NCHW4_NCHW: 25
  oprkit.RelayoutMode.NCHW_NCHW4_WEIGHT: 26
  oprkit.RelayoutMode.NCHW_NHWC: 29
  oprkit.RelayoutMode.NHWC_NCHW: 30
  oprkit.SequenceGather.inputs: [src, seqlens, cu_seqlens, page_table]
  oprkit.SequenceGather.outputs: [dst]
  oprkit.SequenceScatter.inputs: [src, cu_seqlens]
  oprkit.SequenceScatter.outputs: [dst]
  oprkit.SoftmaxBackward.inputs: [dst, diff]
  oprkit.SoftmaxBackward.outputs: [grad]
  oprkit.SoftmaxForward.inputs: [src]
  oprkit.SoftmaxForward.outputs: [dst]
  oprkit.Sparse.DENSE: 0
  oprkit.Sparse.GROUP: 1
  oprkit.Strategy.HEURISTIC: 1
  oprkit.Strategy.PROFILE: 2
  oprkit.TensorCombinationType.NONE: 0
  oprkit.TensorCombinationType.ONLY_MASK: 1
  oprkit.TensorCombinationType.ONLY_BIASKV: 2
  oprkit.TensorCombinationType.ALL: 3
  oprkit.TuningRecord fields: [device, operator, problem, scope, versions, trials]
  oprkit::attention returns: (Tensor, Tensor)
  oprkit::attention_backward returns: Tensor[]
  oprkit::attention_weights returns: Tensor
  oprkit::conv_bias returns: Tensor
  oprkit::decode_attention returns: (Tensor, Tensor)
  oprkit::multi_head_attention returns: (Tensor, Tensor, Tensor, Tensor)
  oprkit::multi_head_attention_backward returns: (Tensor, Tensor, Tensor, Tensor, Tensor, Tensor)
at_least:
  oprkit: [Add, Algorithm, AlgorithmInfo, Alignment, Args, ArgumentError, ArgumentTypeError, AttnMaskType, AttnSoftmax, AttnSoftmaxBackward,
    AttnWeights, Attribute, Availability, BiasType, Binder, CompileError, ComposedAlgorithm, ComputeMode, ConvBiasForward,
    ConvMode, CudaHandle, DType, DecodeAttn, Device, DeviceError, DeviceMismatchError, DropoutBackward, DropoutForward, ExecutionPolicy,
    Explanation, Fill, Finding, Format, FusedAttnBackward, FusedAttnForward, Gpu, Handle, KVCacheAppend, KVCacheRead, Kernel,
    Launch, MHALayout, MatrixMul, MultiHeadAttnBackward, MultiHeadAttnForward, NoAlgorithmError, NonlineMode, Operator, OprkitError,
    OutOfRangeError, PageScatter, Param, Plan, PreprocessedFilter, QuantizedF8, QuantizedS32, QuantizedS8, Recipe, ReduceSum,
    Relayout, RelayoutFormat, RelayoutMode, SequenceGather, SequenceScatter, SoftmaxBackward, SoftmaxForward, Sparse, Step,
    Strategy, SubOperator, Tensor, TensorCombinationType, TensorLayout, Trial, Tuning, TuningCache, TuningCacheError, TuningRecord,
    Unavailable, UnknownNameError, UnsupportedError, WorkspaceBundle, WorkspaceError, bfloat16, bool_, create_handle, float16,
    float32, functional, int32, int64, register_algorithm, register_operator, split_qkv, uint8]
  oprkit.functional: [attention, conv_bias, decode_attention, multi_head_attention, relayout, run, shared_handle]
  oprkit.torch: [MultiheadAttention, attention, attention_weights, conv_bias, decode_attention, flash_attn, multi_head_attention,
    register_with_transformers, scaled_dot_product_attention, sequence_parallel_attention]
  oprkit.torch.flash_attn: [flash_attn_func, flash_attn_kvpacked_func, flash_attn_qkvpacked_func, flash_attn_varlen_func,
    flash_attn_varlen_kvpacked_func, flash_attn_varlen_qkvpacked_func, flash_attn_with_kvcache]
  oprkit.testing: [BUILTIN_SPECS, Case, CheckError, Checker, OfflineHandle, SpecError, generate_tests, load_specs]
  oprkit.Add bases: [Operator]
  oprkit.Add attributes: [in_place, inputs, name, outputs]
  oprkit.Algorithm attributes: [attribute, repacks]
  oprkit.AlgorithmInfo attributes: [attribute, config, name, parts, policy, workspace_in_bytes]
  oprkit.Args attributes: [config, constants, cuda, handle, key, layouts, operator, param, parts, pin, writes_nothing, written]
  oprkit.ArgumentError bases: [OprkitError, ValueError, Exception, BaseException]
  oprkit.ArgumentTypeError bases: [OprkitError, TypeError, Exception, BaseException]
  oprkit.AttnSoftmax bases: [Operator]
  oprkit.AttnSoftmax.keyword_inputs: [key_windows, rng_state]
  oprkit.AttnSoftmax.optional: [bias, seqlens_q, seqlens_k, cu_seqlens_q, cu_seqlens_k, alibi_slopes, sinks, lse]
  oprkit.AttnSoftmax attributes: [Param, inputs, keyword_inputs, name, optional, outputs]
  oprkit.AttnSoftmaxBackward bases: [Operator]
  oprkit.AttnSoftmaxBackward.keyword_inputs: [key_windows, rng_state, dlse]
  oprkit.AttnSoftmaxBackward.optional: [bias, seqlens_q, seqlens_k, cu_seqlens_q, cu_seqlens_k, alibi_slopes, sinks, weights,
    dbias, dsinks]
  oprkit.AttnSoftmaxBackward attributes: [Param, forward, inputs, keyword_inputs, name, optional, outputs]
  oprkit.AttnWeights bases: [Operator]
  oprkit.AttnWeights.keyword_inputs: [key_windows]
  oprkit.AttnWeights.optional: [bias, seqlens_q, seqlens_k, alibi_slopes, sinks, rng_state]
  oprkit.AttnWeights attributes: [Param, fixed_axes, inputs, keyword_inputs, name, optional, outputs]
  oprkit.Attribute bases: [int]
  oprkit.CompileError bases: [OprkitError, RuntimeError, Exception, BaseException]
  oprkit.ComposedAlgorithm bases: [Algorithm]
  oprkit.ComposedAlgorithm attributes: [attribute]
  oprkit.ConvBiasForward bases: [Operator]
  oprkit.ConvBiasForward.aliases: [ConvBias]
  oprkit.ConvBiasForward.keyword_inputs: [filter_scale]
  oprkit.ConvBiasForward.optional: [bias, z]
  oprkit.ConvBiasForward.Param.aliases: [nonlineMode=nonline_mode]
  oprkit.ConvBiasForward attributes: [Param, aliases, fixed_axes, in_place, inputs, keyword_inputs, name, optional, outputs,
    preprocesses]
  oprkit.CudaHandle bases: [Handle]
  oprkit.CudaHandle attributes: [gpu]
  oprkit.DType attributes: [itemsize, name, scale, storage]
  oprkit.DecodeAttn bases: [Operator]
  oprkit.DecodeAttn.optional: [k, v, page_table, v_page_table, q_bias, k_bias, v_bias, rotary_cos, rotary_sin, alibi_slopes,
    bias, sinks, cache_indirection, lse]
  oprkit.DecodeAttn attributes: [Param, fixed_axes, inputs, name, optional, outputs]
  oprkit.Device bases: [tuple]
  oprkit.Device attributes: [kind, ordinal]
  oprkit.DeviceError bases: [OprkitError, RuntimeError, Exception, BaseException]
  oprkit.DeviceMismatchError bases: [ArgumentError, OprkitError, ValueError, Exception, BaseException]
  oprkit.DropoutBackward bases: [Operator]
  oprkit.DropoutBackward.optional: [reservespace]
  oprkit.DropoutBackward attributes: [Param, forward, inputs, name, optional, outputs, reserves]
  oprkit.DropoutForward bases: [Operator]
  oprkit.DropoutForward.aliases: [Dropout]
  oprkit.DropoutForward.keyword_inputs: [rng_state]
  oprkit.DropoutForward attributes: [Param, aliases, inputs, keyword_inputs, name, outputs, reserves, state_output]
  oprkit.ExecutionPolicy attributes: [algo, config, sub_policy]
  oprkit.Explanation attributes: [__getitem__, __iter__, chosen, findings, pinned, problem, tuned]
  oprkit.Fill bases: [Operator]
  oprkit.Fill attributes: [Param, inputs, name, outputs]
  oprkit.Finding attributes: [chosen, info, microseconds, name, reason, status]
  oprkit.FusedAttnBackward bases: [Operator]
  oprkit.FusedAttnBackward.keyword_inputs: [key_windows, dlse]
  oprkit.FusedAttnBackward.optional: [bias, seqlens_q, seqlens_k, cu_seqlens_q, cu_seqlens_k, page_table, alibi_slopes, sinks,
    rng_state, lse, reservespace, dq, dk, dv, dbias, dsinks]
  oprkit.FusedAttnBackward attributes: [Param, fixed_axes, forward, inputs, keyword_inputs, name, optional, outputs, reserves]
  oprkit.FusedAttnForward bases: [Operator]
  oprkit.FusedAttnForward.aliases: [FusedAttn]
  oprkit.FusedAttnForward.keyword_inputs: [key_windows]
  oprkit.FusedAttnForward.optional: [bias, seqlens_q, seqlens_k, cu_seqlens_q, cu_seqlens_k, page_table, alibi_slopes, sinks,
    rng_state, lse]
  oprkit.FusedAttnForward attributes: [Param, aliases, fixed_axes, inputs, keyword_inputs, name, optional, outputs, reserves,
    state_output]
  oprkit.Gpu attributes: [arch, l2_bytes, name, shared_bytes, sm, sm_count]
  oprkit.Handle attributes: [can_launch, device, negative_attr, positive_attr, strategy, stream, workspace_limit_in_bytes]
  oprkit.Handle setters: [strategy, stream]
  oprkit.KVCacheAppend bases: [Operator]
  oprkit.KVCacheAppend.optional: [q, k, v, page_table, v_page_table, q_bias, k_bias, v_bias, rotary_cos, rotary_sin, seqlens,
    cu_seqlens, out, seqlens_k]
  oprkit.KVCacheAppend attributes: [Param, fixed_axes, inputs, name, optional, outputs]
  oprkit.KVCacheRead bases: [Operator]
  oprkit.KVCacheRead.optional: [page_table, v_page_table, alibi_slopes, bias, cache_indirection]
  oprkit.KVCacheRead attributes: [Param, inputs, name, optional, outputs]
  oprkit.Kernel attributes: [entry, log]
  oprkit.MatrixMul bases: [Operator]
  oprkit.MatrixMul.aliases: [MatrixMulForward, BatchedMatrixMul]
  oprkit.MatrixMul.keyword_inputs: [bias]
  oprkit.MatrixMul attributes: [aliases, fixed_axes, inputs, keyword_inputs, name, outputs]
  oprkit.MultiHeadAttnBackward bases: [Operator]
  oprkit.MultiHeadAttnBackward.optional: [keys, values, qkvo_weight_bias, attn_mask, attn_weight, mask_reservespace, othr_reservespace,
    dqueries, dkeys, dvalues, dqkvo_weight_bias, dbias_k, dbias_v]
  oprkit.MultiHeadAttnBackward.Param.aliases: [embeding_size=embedding_size]
  oprkit.MultiHeadAttnBackward attributes: [Param, forward, inputs, name, optional, outputs, reserves]
  oprkit.MultiHeadAttnForward bases: [Operator]
  oprkit.MultiHeadAttnForward.aliases: [MultiHeadAttn]
  oprkit.MultiHeadAttnForward.keyword_inputs: [rng_state]
  oprkit.MultiHeadAttnForward.optional: [keys, values, qkvo_weight_bias, attn_mask, bias_k, bias_v]
  oprkit.MultiHeadAttnForward.Param.aliases: [embeding_size=embedding_size]
  oprkit.MultiHeadAttnForward attributes: [Param, aliases, inputs, keyword_inputs, name, optional, outputs, reserves, state_output]
  oprkit.NoAlgorithmError bases: [OprkitError, RuntimeError, Exception, BaseException]
  oprkit.Operator attributes: [Param, aliases, execution_policy, fixed_axes, forward, handle, in_place, keyword_inputs, optional,
    param, preprocesses, reserves, state_output]
  oprkit.Operator setters: [execution_policy, param]
  oprkit.OprkitError bases: [Exception, BaseException]
  oprkit.OutOfRangeError bases: [OprkitError, IndexError, LookupError, Exception, BaseException]
  oprkit.PageScatter bases: [Operator]
  oprkit.PageScatter attributes: [inputs, name, outputs]
  oprkit.Param attributes: [aliases, lengths, may_be_infinite]
  oprkit.Plan attributes: [algorithm, all_configs, attribute, config, layouts, policy, workspace_in_bytes]
  oprkit.PreprocessedFilter attributes: [algorithm, layouts, param, policy, size_in_bytes]
  oprkit.Recipe attributes: [arguments, calls, chunks]
  oprkit.ReduceSum bases: [Operator]
  oprkit.ReduceSum attributes: [inputs, name, outputs]
  oprkit.Relayout bases: [Operator]
  oprkit.Relayout attributes: [inputs, name, outputs]
  oprkit.RelayoutFormat bases: [Operator]
  oprkit.RelayoutFormat attributes: [Param, inputs, name, outputs]
  oprkit.SequenceGather bases: [Operator]
  oprkit.SequenceGather.optional: [seqlens, cu_seqlens, page_table]
  oprkit.SequenceGather attributes: [Param, inputs, name, optional, outputs]
  oprkit.SequenceScatter bases: [Operator]
  oprkit.SequenceScatter attributes: [inputs, name, outputs]
  oprkit.SoftmaxBackward bases: [Operator]
  oprkit.SoftmaxBackward attributes: [Param, forward, inputs, name, outputs]
  oprkit.SoftmaxForward bases: [Operator]
  oprkit.SoftmaxForward.aliases: [Softmax]
  oprkit.SoftmaxForward attributes: [Param, aliases, inputs, name, outputs]
  oprkit.SubOperator attributes: [algorithm, args, role]
  oprkit.Tensor attributes: [__dlpack__, __dlpack_device__, __getitem__, device, dtype, home_stream, layout, ndim, owner,
    ptr, readonly, shape, strides]
  oprkit.TensorLayout attributes: [alignment, dtype, nbytes, ndim, shape, size, span, strides]
  oprkit.Trial attributes: [label, microseconds, policy, rejection, workspace_in_bytes]
  oprkit.Tuning attributes: [best, heuristic, problem, trials]
  oprkit.TuningCache attributes: [path]
  oprkit.TuningCacheError bases: [OprkitError, RuntimeError, Exception, BaseException]
  oprkit.TuningRecord bases: [tuple]
  oprkit.TuningRecord attributes: [device, operator, problem, scope, trials, versions]
  oprkit.Unavailable attributes: [__bool__, reason]
  oprkit.UnknownNameError bases: [OprkitError, ValueError, Exception, BaseException]
  oprkit.UnsupportedError bases: [OprkitError, NotImplementedError, RuntimeError, Exception, BaseException]
  oprkit.WorkspaceError bases: [ArgumentError, OprkitError, ValueError, Exception, BaseException]
  oprkit.testing.Case attributes: [available, devices, name, operator, param, refused, tensors, tolerance, unavailable]
  oprkit.testing.CheckError bases: [OprkitError, AssertionError, Exception, BaseException]
  oprkit.testing.OfflineHandle bases: [CudaHandle, Handle]
  oprkit.testing.OfflineHandle attributes: [can_launch, gpu, kernels]
  oprkit.testing.SpecError bases: [ArgumentError, OprkitError, ValueError, Exception, BaseException]
  $ oprkit options: []
  $ oprkit demo options: [--device VALUE=None]
  $ oprkit info options: [--json]
  $ oprkit list options: [--json]
  $ oprkit explain options: [--device VALUE=None, --match VALUE='', --workspace-limit VALUE=None, --require VALUE=None, --exclude
      VALUE=None, --json]
  $ oprkit tune options: [--device VALUE=None, --match VALUE='', --algorithm VALUE=None, --workspace-limit VALUE=None, --require
      VALUE=None, --exclude VALUE=None, --json]
  $ oprkit bench options: [--device VALUE=None, --match VALUE='', --algorithm VALUE=None, --workspace-limit VALUE=None, --require
      VALUE=None, --exclude VALUE=None, --json]
  $ oprkit check options: [--device VALUE=None, --match VALUE='', --algorithm VALUE=None, --jobs VALUE=None, --json]
  $ oprkit cache options: []
  $ oprkit cache show options: [--json]
  $ oprkit cache clear options: [--kernels]
  $ oprkit cache export options: []
  $ oprkit cache import options: []
at_most:
  oprkit.Algorithm abstract methods: [prepare]
  oprkit.ComposedAlgorithm abstract methods: [compose]
  oprkit.Operator abstract methods: [deduce]
  $ oprkit required options: []
  $ oprkit demo required options: []
  $ oprkit info required options: []
  $ oprkit list required options: []
  $ oprkit explain required options: []
  $ oprkit tune required options: []
  $ oprkit bench required options: []
  $ oprkit check required options: []
  $ oprkit cache required options: []
  $ oprkit cache show required options: []
  $ oprkit cache clear required options: []
  $ oprkit cache export required options: []
  $ oprkit cache import required options: []
