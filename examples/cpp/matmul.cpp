#include <bitlathe/bitlathe.hpp>
#include <iostream>
#include <vector>

int main() {
  using bitlathe::DType;
  std::vector<float> a(8 * 128, -0.5F);
  std::vector<float> x(128, 1.0F);

  const bitlathe::Weight w = bitlathe::quantize({a.data(), DType::float32, {8, 128}}, "int4", 32);
  const bitlathe::Array y = bitlathe::matmul({x.data(), DType::float32, {1, 128}}, w);
  std::cout << "y[0] = " << static_cast<const float*>(y.view.data)[0] << '\n';
}
