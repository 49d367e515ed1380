"""The parts of TFLite's schema.fbs that the reader needs."""

from dataclasses import replace

from workers.converters.tflite import flatbuffer
from workers.converters.tflite.flatbuffer import BOOL, FLOAT32, INT32, UINT8, UINT32, Layout, Vector, enum

# In the order of their codes.
_OPERATORS = """
    ADD AVERAGE_POOL_2D CONCATENATION CONV_2D DEPTHWISE_CONV_2D DEPTH_TO_SPACE DEQUANTIZE EMBEDDING_LOOKUP FLOOR
    FULLY_CONNECTED HASHTABLE_LOOKUP L2_NORMALIZATION L2_POOL_2D LOCAL_RESPONSE_NORMALIZATION LOGISTIC LSH_PROJECTION
    LSTM MAX_POOL_2D MUL RELU RELU_N1_TO_1 RELU6 RESHAPE RESIZE_BILINEAR RNN SOFTMAX SPACE_TO_DEPTH SVDF TANH
    CONCAT_EMBEDDINGS SKIP_GRAM CALL CUSTOM EMBEDDING_LOOKUP_SPARSE PAD UNIDIRECTIONAL_SEQUENCE_RNN GATHER
    BATCH_TO_SPACE_ND SPACE_TO_BATCH_ND TRANSPOSE MEAN SUB DIV SQUEEZE UNIDIRECTIONAL_SEQUENCE_LSTM STRIDED_SLICE
    BIDIRECTIONAL_SEQUENCE_RNN EXP TOPK_V2 SPLIT LOG_SOFTMAX DELEGATE BIDIRECTIONAL_SEQUENCE_LSTM CAST PRELU MAXIMUM
    ARG_MAX MINIMUM LESS NEG PADV2 GREATER GREATER_EQUAL LESS_EQUAL SELECT SLICE SIN TRANSPOSE_CONV SPARSE_TO_DENSE TILE
    EXPAND_DIMS EQUAL NOT_EQUAL LOG SUM SQRT RSQRT SHAPE POW ARG_MIN FAKE_QUANT REDUCE_PROD REDUCE_MAX PACK LOGICAL_OR
    ONE_HOT LOGICAL_AND LOGICAL_NOT UNPACK REDUCE_MIN FLOOR_DIV REDUCE_ANY SQUARE ZEROS_LIKE FILL FLOOR_MOD RANGE
    RESIZE_NEAREST_NEIGHBOR LEAKY_RELU SQUARED_DIFFERENCE MIRROR_PAD ABS SPLIT_V UNIQUE CEIL REVERSE_V2 ADD_N GATHER_ND
    COS WHERE RANK ELU REVERSE_SEQUENCE MATRIX_DIAG QUANTIZE MATRIX_SET_DIAG ROUND HARD_SWISH IF WHILE
    NON_MAX_SUPPRESSION_V4 NON_MAX_SUPPRESSION_V5 SCATTER_ND SELECT_V2 DENSIFY SEGMENT_SUM BATCH_MATMUL
    PLACEHOLDER_FOR_GREATER_OP_CODES CUMSUM CALL_ONCE BROADCAST_TO RFFT2D CONV_3D IMAG REAL COMPLEX_ABS HASHTABLE
    HASHTABLE_FIND HASHTABLE_IMPORT HASHTABLE_SIZE REDUCE_ALL CONV_3D_TRANSPOSE VAR_HANDLE READ_VARIABLE ASSIGN_VARIABLE
    BROADCAST_ARGS RANDOM_STANDARD_NORMAL BUCKETIZE RANDOM_UNIFORM MULTINOMIAL GELU DYNAMIC_UPDATE_SLICE RELU_0_TO_1
    UNSORTED_SEGMENT_PROD UNSORTED_SEGMENT_MAX UNSORTED_SEGMENT_SUM ATAN2 UNSORTED_SEGMENT_MIN SIGN BITCAST BITWISE_XOR
    RIGHT_SHIFT STABLEHLO_LOGISTIC STABLEHLO_ADD STABLEHLO_DIVIDE STABLEHLO_MULTIPLY STABLEHLO_MAXIMUM STABLEHLO_RESHAPE
    STABLEHLO_CLAMP STABLEHLO_CONCATENATE STABLEHLO_BROADCAST_IN_DIM STABLEHLO_CONVOLUTION STABLEHLO_SLICE
    STABLEHLO_CUSTOM_CALL STABLEHLO_REDUCE STABLEHLO_ABS STABLEHLO_AND STABLEHLO_COSINE STABLEHLO_EXPONENTIAL
    STABLEHLO_FLOOR STABLEHLO_LOG STABLEHLO_MINIMUM STABLEHLO_NEGATE STABLEHLO_OR STABLEHLO_POWER STABLEHLO_REMAINDER
    STABLEHLO_RSQRT STABLEHLO_SELECT STABLEHLO_SUBTRACT STABLEHLO_TANH STABLEHLO_SCATTER STABLEHLO_COMPARE
    STABLEHLO_CONVERT STABLEHLO_DYNAMIC_SLICE STABLEHLO_DYNAMIC_UPDATE_SLICE STABLEHLO_PAD STABLEHLO_IOTA
    STABLEHLO_DOT_GENERAL STABLEHLO_REDUCE_WINDOW STABLEHLO_SORT STABLEHLO_WHILE STABLEHLO_GATHER STABLEHLO_TRANSPOSE
    DILATE STABLEHLO_RNG_BIT_GENERATOR REDUCE_WINDOW STABLEHLO_COMPOSITE STABLEHLO_SHIFT_LEFT STABLEHLO_CBRT
    STABLEHLO_CASE
"""
OPERATORS = dict(enumerate(_OPERATORS.split()))
_DTYPES = """
    float32 float16 int32 uint8 int64 string bool int16 complex64 int8 float64 complex128 uint64 resource variant
    uint32 uint16 int4 bfloat16 int2 uint4
"""

DTYPE = enum(*_DTYPES.split())
INTS = Vector(INT32)
DILATION = replace(INT32, default=1)
ACTIVATION = {"fused_activation_function": enum("NONE", "RELU", "RELU_N1_TO_1", "RELU6", "TANH", "SIGN_BIT")}
PADDING = {"padding": enum("SAME", "VALID")}
WINDOW = PADDING | {"stride_w": INT32, "stride_h": INT32}
DILATIONS = {"dilation_w_factor": DILATION, "dilation_h_factor": DILATION}
SAMPLING = {"align_corners": BOOL, "half_pixel_centers": BOOL}
CELL = ACTIVATION | {"cell_clip": FLOAT32, "proj_clip": FLOAT32}
# These choose among LiteRT's integer kernels, and leave the op's meaning as it is.
ACCUMULATOR = {"quantized_bias_type": None}
HYBRID_KERNEL = {"asymmetric_quantize_inputs": None}
INT16_KERNEL = {"pot_scale_int16": None}

# The members of BuiltinOptions that have fields. What is not read here repeats what the op's tensors say.
OPTIONS: dict[int, Layout] = {
    1: {**WINDOW, **ACTIVATION, **DILATIONS, **ACCUMULATOR},  # Conv2D
    2: {**WINDOW, "depth_multiplier": None, **ACTIVATION, **DILATIONS},  # DepthwiseConv2D
    5: {**WINDOW, "filter_width": INT32, "filter_height": INT32, **ACTIVATION},  # Pool2D
    6: {"rank": INT32, **ACTIVATION, **HYBRID_KERNEL},  # SVDF
    7: {**ACTIVATION, **HYBRID_KERNEL},  # RNN
    8: {  # FullyConnected
        **ACTIVATION,
        "weights_format": enum("DEFAULT", "SHUFFLED4x16INT8"),
        "keep_num_dims": BOOL,
        **HYBRID_KERNEL,
        **ACCUMULATOR,
    },
    9: {"beta": FLOAT32},  # Softmax
    10: {"axis": INT32, **ACTIVATION},  # Concatenation
    11: {**ACTIVATION, **INT16_KERNEL},  # Add
    12: ACTIVATION,  # L2Norm
    13: {"radius": INT32, "bias": FLOAT32, "alpha": FLOAT32, "beta": FLOAT32},  # LocalResponseNormalization
    14: {**CELL, "kernel_type": enum("FULL", "BASIC"), **HYBRID_KERNEL},  # LSTM
    15: {"new_height": None, "new_width": None, **SAMPLING},  # ResizeBilinear
    17: {"new_shape": INTS},  # Reshape
    19: {"block_size": INT32},  # SpaceToDepth
    21: ACTIVATION,  # Mul
    23: {"axis": INT32, "batch_dims": INT32},  # Gather
    27: {"keep_dims": BOOL},  # Reducer
    28: {**ACTIVATION, **INT16_KERNEL},  # Sub
    29: ACTIVATION,  # Div
    30: {"squeeze_dims": INTS},  # Squeeze
    31: {"time_major": BOOL, **ACTIVATION, **HYBRID_KERNEL},  # SequenceRNN
    32: {  # StridedSlice
        **dict.fromkeys(["begin_mask", "end_mask", "ellipsis_mask", "new_axis_mask", "shrink_axis_mask"], INT32),
        "offset": BOOL,
    },
    35: {"num_splits": None},  # Split
    37: {"in_data_type": None, "out_data_type": None},  # Cast
    40: {"output_type": None},  # ArgMax
    49: {**WINDOW, **ACTIVATION, **ACCUMULATOR},  # TransposeConv
    50: {"validate_indices": None},  # SparseToDense
    55: {"out_type": None},  # Shape
    57: {"output_type": None},  # ArgMin
    58: {"min": FLOAT32, "max": FLOAT32, "num_bits": INT32, "narrow_range": BOOL},  # FakeQuant
    59: {"values_count": None, "axis": INT32},  # Pack
    61: {"axis": INT32},  # OneHot
    64: {"num": None, "axis": INT32},  # Unpack
    69: {**CELL, "merge_outputs": BOOL, "time_major": replace(BOOL, default=True), **HYBRID_KERNEL},  # Bidirectional
    71: {**CELL, "time_major": BOOL, **HYBRID_KERNEL, "diagonal_recurrent_tensors": BOOL},  # SequenceLSTM
    74: SAMPLING,  # ResizeNearestNeighbor
    75: {"alpha": FLOAT32},  # LeakyRelu
    77: {"mode": enum("REFLECT", "SYMMETRIC")},  # MirrorPad
    79: {"num_splits": None},  # SplitV
    80: {"idx_out_type": None},  # Unique
    87: {"seq_dim": INT32, "batch_dim": INT32},  # ReverseSequence
    92: {"then_subgraph_index": INT32, "else_subgraph_index": INT32},  # If
    93: {"cond_subgraph_index": INT32, "body_subgraph_index": INT32},  # While
    94: {"block_size": INT32},  # DepthToSpace
    101: {"adj_x": BOOL, "adj_y": BOOL, **HYBRID_KERNEL},  # BatchMatMul
    102: {"exclusive": BOOL, "reverse": BOOL},  # Cumsum
    103: {"init_subgraph_index": INT32},  # CallOnce
    106: {**PADDING, "stride_d": INT32, **WINDOW, **ACTIVATION, "dilation_d_factor": DILATION, **DILATIONS},  # Conv3D
    111: {"container": flatbuffer.TEXT, "shared_name": flatbuffer.TEXT},  # VarHandle
    114: {"seed": None, "seed2": None},  # Random
    115: {"boundaries": Vector(FLOAT32)},  # Bucketize
    116: {"approximate": BOOL},  # Gelu
}
OPTIONS_2: dict[int, Layout] = {
    21: {  # StableHLOComposite, which means what its decomposition does
        "name": None,
        "decomposition_subgraph_index": INT32,
        **dict.fromkeys(["composite_attributes", "composite_attributes_format", "version"]),
    },
}

QUANTIZATION: Layout = {
    "min": None,
    "max": None,
    "scale": Vector(FLOAT32),
    "zero_point": Vector(flatbuffer.INT64),
    "details_type": UINT8,
    "details": None,
    "quantized_dimension": INT32,
}
INDICES = flatbuffer.Union(
    {1: {"values": INTS}, 2: {"values": Vector(flatbuffer.UINT16)}, 3: {"values": flatbuffer.BYTES}}
)
SPARSE_DIMENSION: Layout = {
    "format": enum("DENSE", "SPARSE_CSR"),
    "dense_size": INT32,
    "array_segments_type": UINT8,
    "array_segments": INDICES,
    "array_indices_type": UINT8,
    "array_indices": INDICES,
}
TENSOR: Layout = {
    "shape": INTS,
    "type": DTYPE,
    "buffer": UINT32,
    "name": flatbuffer.TEXT,
    "quantization": QUANTIZATION,
    "is_variable": BOOL,
    "sparsity": {"traversal_order": INTS, "block_map": INTS, "dim_metadata": Vector(SPARSE_DIMENSION)},
    "shape_signature": INTS,
    "has_rank": None,
    "variant_tensors": None,
    "external_buffer": UINT32,
}
OPERATOR: Layout = {
    "opcode_index": UINT32,
    "inputs": INTS,
    "outputs": INTS,
    "builtin_options_type": UINT8,
    "builtin_options": flatbuffer.Union(OPTIONS),
    "custom_options": flatbuffer.BYTES,
    **dict.fromkeys(["custom_options_format", "mutating_variable_inputs", "intermediates"]),
    "large_custom_options_offset": flatbuffer.UINT64,
    "large_custom_options_size": flatbuffer.UINT64,
    "builtin_options_2_type": UINT8,
    "builtin_options_2": flatbuffer.Union(OPTIONS_2),
}
PORTS = Vector({"name": flatbuffer.TEXT, "tensor_index": UINT32})
MODEL: Layout = {
    "version": UINT32,
    "operator_codes": Vector(
        {
            "deprecated_builtin_code": flatbuffer.INT8,
            "custom_code": flatbuffer.TEXT,
            "version": None,
            "builtin_code": INT32,
        }
    ),
    "subgraphs": Vector({"tensors": Vector(TENSOR), "inputs": INTS, "outputs": INTS, "operators": Vector(OPERATOR)}),
    "description": None,
    "buffers": Vector({"data": flatbuffer.BYTES, "offset": flatbuffer.UINT64, "size": flatbuffer.UINT64}),
    "metadata_buffer": None,
    "metadata": None,
    "signature_defs": Vector(
        {"inputs": PORTS, "outputs": PORTS, "signature_key": None, "deprecated_tag": None, "subgraph_index": UINT32}
    ),
}
