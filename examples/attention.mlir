// One decoding step of grouped-query attention: 8 query heads share 2 heads of keys, which are repeated to match.
func.func public @main(%query: tensor<4x8x64xf32>, %keys: tensor<4x512x2x64xf32>) -> tensor<4x8x512xf32> {
  %by_head = stablehlo.transpose %keys, dims = [0, 2, 1, 3] : (tensor<4x512x2x64xf32>) -> tensor<4x2x512x64xf32>
  %copies = stablehlo.broadcast_in_dim %by_head, dims = [0, 1, 3, 4] : (tensor<4x2x512x64xf32>) -> tensor<4x2x4x512x64xf32>
  %repeated = stablehlo.reshape %copies : (tensor<4x2x4x512x64xf32>) -> tensor<4x8x512x64xf32>
  %scores = stablehlo.dot_general %query, %repeated, batching_dims = [0, 1] x [0, 1], contracting_dims = [2] x [3]
      : (tensor<4x8x64xf32>, tensor<4x8x512x64xf32>) -> tensor<4x8x512xf32>
  %width = stablehlo.constant dense<64.0> : tensor<f32>
  %root = stablehlo.rsqrt %width : tensor<f32>
  %scale = stablehlo.broadcast_in_dim %root, dims = [] : (tensor<f32>) -> tensor<4x8x512xf32>
  %scaled = stablehlo.multiply %scores, %scale : tensor<4x8x512xf32>
  return %scaled : tensor<4x8x512xf32>
}
