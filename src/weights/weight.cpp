#include "bitlathe/weight.hpp"

#include "base/support/error.hpp"
#include "base/types/array_view.hpp"
#include "runtime/arrays.hpp"
#include "weights/packed_weight.hpp"
#include "weights/residency.hpp"
#include "weights/scheme_constants.hpp"

namespace bitlathe {

const Shape& Weight::shape() const { return packed_->shape; }
const std::string& Weight::dtype() const { return packed_->scheme.format.name; }
const std::string& Weight::device() const { return packed_->device->facts.name; }
std::int64_t Weight::nbytes() const { return packed_->size; }

void dequantize(const PackedWeight& weight, const ArrayView& out, Stream stream) {
  const std::int64_t columns = weight.scheme.columns;
  const std::int64_t matrices = element_count(weight.shape) / weight.rows() / columns;
  const ArrayView stack = view_on(*weight.device, out.data, out.dtype, {matrices, weight.rows(), columns});
  const std::int64_t count = weight.has_experts_apart() ? 1 : matrices;  // in a block
  for (std::int64_t first = 0; first < matrices; first += count) {
    const Hold hold(weight, first, stream, !weight.has_experts_apart());
    const ArrayView part = slice(stack, first, count);
    if (weight.device->facts.target.family != Family::cpu) {
      const PackedWeight::Expert own = weight.has_experts_apart() ? weight.expert(first) : weight.all_experts();
      weight.device->executable(gpu_dequantize_request(weight.scheme, weight.packing, out.dtype))
          .run({own.words, own.scale_blocks, own.global_scales, weight.values, weight.columns, part}, stream);
      continue;
    }
    for_each_slab(part.shape, [&](std::int64_t first_row, std::int64_t rows) {
      const Slab slab = weight.unpack(first * weight.rows() + first_row, rows);
      const std::span values(static_cast<float*>(part.data) + first_row * columns, rows * columns);
      for (std::int64_t row = 0; row < rows; ++row)
        decode_row(weight.scheme, slab, row, values.subspan(row * columns, columns));
    });
  }
}

Array Weight::dequantize() const {
  Array result = new_array(*packed_->device, DType::float32, packed_->shape);
  bitlathe::dequantize(*packed_, result.view, nullptr);
  packed_->device->synchronize(nullptr);
  return result;
}

Weight Weight::to(std::string_view device) const {
  Device& destination = device_named(device);
  return &destination == packed_->device ? *this : packed_on(destination, source_of(*this));
}

Weight Weight::shard(std::int64_t axis, std::int64_t rank, std::int64_t world) const {
  return packed_on(*packed_->device, shard_of(source_of(*this), axis, rank, world));
}

Weight concat(std::span<const Weight> weights) {
  std::vector<WeightSource> parts;
  for (const Weight& weight : weights) {
    if (weight.device() != weights[0].device())
      throw value_error("weight {} is on {} but weight 0 is on {}", parts.size(), weight.device(), weights[0].device());
    parts.push_back(source_of(weight));
  }
  const WeightSource whole = joined(std::move(parts));
  return packed_on(*weights[0].packed().device, whole);
}

}  // namespace bitlathe
