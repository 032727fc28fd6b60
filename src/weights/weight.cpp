#include "bitlathe/weight.hpp"

#include "base/support/error.hpp"
#include "runtime/arrays.hpp"
#include "weights/decoding.hpp"
#include "weights/packed_weight.hpp"
#include "weights/residency.hpp"

namespace bitlathe {

const Shape& Weight::shape() const { return packed_->shape; }
const std::string& Weight::dtype() const { return packed_->scheme.format.name; }
const std::string& Weight::device() const { return packed_->facts.name; }
std::int64_t Weight::nbytes() const { return packed_->size; }

Array Weight::dequantize() const {
  Array result = new_array(*packed_->device, DType::float32, packed_->shape);
  run_once(*this, dequantize_launches(*this, result.view), nullptr);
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

Weight concat(std::span<const Weight> weights, bool interleave) {
  std::vector<WeightSource> parts;
  for (const Weight& weight : weights) {
    if (weight.device() != weights[0].device())
      throw value_error("weight {} is on {} but weight 0 is on {}", parts.size(), weight.device(), weights[0].device());
    parts.push_back(source_of(weight));
  }
  const WeightSource whole = (interleave ? interleaved : joined)(std::move(parts));
  return packed_on(*weights[0].packed().device, whole);
}

}  // namespace bitlathe
