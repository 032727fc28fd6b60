// weight [N / 4, K] has each quarter of the rows in two bits of its bytes.
#include "base/types/array_view.hpp"
#include "checkpoints/layer.hpp"

namespace bitlathe::checkpoints {

WeightSource read_bitnet(const Layer& layer) {
  const Array& packed = layer.tensor("weight", DType::uint8, 2);
  const Shape shape{4 * packed.view.shape[0], packed.view.shape[1]};
  const bool divides = layer.config["linear_class"].one_of({"bitlinear", "autobitlinear"}, "bitlinear") == "bitlinear";
  Array scale = scalar(divides ? 1 / layer.number("weight_scale") : layer.number("weight_scale"));
  scale.view.shape = scale.view.strides = {1, 1};
  return coded_source(shape, make_scheme(format_named("ternary"), shape, std::nullopt), {{scale}, shape[0]},
                      [packed](std::int64_t first_row, std::span<Code> codes) {
                        const std::int64_t quarter = packed.view.shape[0];
                        const std::int64_t columns = packed.view.shape[1];
                        for (std::int64_t row = 0; row * columns < std::ssize(codes); ++row) {
                          const std::byte* bytes = row_address(packed.view, (first_row + row) % quarter);
                          const auto shift = static_cast<int>((first_row + row) / quarter * 2);
                          for (std::int64_t column = 0; column < columns; ++column)
                            codes[row * columns + column] = static_cast<Code>(bytes[column]) >> shift & 3;
                        }
                      });
}

}  // namespace bitlathe::checkpoints
