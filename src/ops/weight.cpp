#include "bitlathe/weight.hpp"

#include "ops/arrays.hpp"
#include "ops/packed_weight.hpp"

namespace bitlathe {

const Shape& Weight::shape() const { return packed_->shape; }
const std::string& Weight::dtype() const { return packed_->scheme.format.name; }
const std::string& Weight::device() const { return packed_->device->facts.name; }
std::int64_t Weight::nbytes() const { return packed_->size; }

Array Weight::dequantize() const {
  const PackedWeight& weight = *packed_;
  const std::int64_t columns = weight.scheme.columns;
  Array result = new_array(*weight.device, DType::float32, weight.shape);
  weight.for_each_slab([&](std::int64_t first_row, std::int64_t rows) {
    const Slab slab = weight.unpack(first_row, rows);
    std::vector<float> values(rows * columns);
    for (std::int64_t row = 0; row < rows; ++row)
      decode_row(weight.scheme, slab, row, std::span(values).subspan(row * columns, columns));
    weight.device->upload(static_cast<float*>(result.view.data) + first_row * columns, values.data(),
                          std::ssize(values) * 4, nullptr);
  });
  return result;
}

Weight Weight::to(std::string_view device) const {
  Device& destination = device_named(device);
  if (&destination == packed_->device) return *this;
  return Weight(
      PackedWeight::build(packed_->shape, packed_->scheme, destination,
                          [&](std::int64_t first_row, std::int64_t rows) { return packed_->unpack(first_row, rows); }));
}

}  // namespace bitlathe
