// The fourth moment of each row.
func.func public @main(%x: tensor<256x512xf32>) -> tensor<256xf32> {
  %four = stablehlo.constant dense<4.0> : tensor<256x512xf32>
  %powers = stablehlo.power %x, %four : tensor<256x512xf32>
  %zero = stablehlo.constant dense<0.0> : tensor<f32>
  %sums = stablehlo.reduce(%powers init: %zero) applies stablehlo.add across dimensions = [1]
      : (tensor<256x512xf32>, tensor<f32>) -> tensor<256xf32>
  return %sums : tensor<256xf32>
}
