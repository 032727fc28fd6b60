#include "cli/measure.hpp"

#include <algorithm>
#include <cmath>
#include <random>

#include "base/support/error.hpp"
#include "base/support/integers.hpp"
#include "base/types/array_view.hpp"
#include "base/types/dtype.hpp"
#include "ops/matmul/matmul.hpp"
#include "ops/matmul/requests.hpp"
#include "runtime/arrays.hpp"
#include "runtime/backends/cpu/thread_pool.hpp"

namespace bitlathe::cli {
namespace {

constexpr int rounds = 15;

// Relative to the L2 norm of a dot product's terms. It allows for weights that are rounded to bfloat16 or to bytes.
constexpr double tolerance = 0.02;
constexpr std::int64_t max_copies = 4096;

// Its rows are overlapping windows of one run of random numbers, which takes no memory to speak of.
Array random_matrix(Device& device, DType dtype, const Shape& shape, std::int64_t row_step) {
  const std::int64_t count = shape[0] * row_step + shape[1];
  std::vector<std::byte> bytes(count * size_of(dtype));
  std::mt19937 generator(count);
  std::normal_distribution<double> normal(0, 0.25);
  const std::int64_t period = std::min<std::int64_t>(count, 1'000'003);
  for (std::int64_t i = 0; i < period; ++i) store_number(&bytes[i * size_of(dtype)], dtype, normal(generator));
  for (std::int64_t i = period * size_of(dtype); i < std::ssize(bytes); ++i)
    bytes[i] = bytes[i - period * size_of(dtype)];
  Array array = new_array(device, dtype, {count});
  device.upload(array.view.data, bytes.data(), std::ssize(bytes), nullptr);
  array.view.shape = shape;
  array.view.strides = {row_step, 1};
  return array;
}

// Of -1, 0 and 1, with a 1 in each 16 columns. No rounding of activations changes it, so its check can be tight.
Array ternary_matrix(Device& device, DType dtype, const Shape& shape) {
  std::vector<std::byte> bytes(element_count(shape) * size_of(dtype));
  std::mt19937 generator(shape[1]);
  for (std::int64_t i = 0; i < element_count(shape); ++i)
    store_number(&bytes[i * size_of(dtype)], dtype, i % shape[1] % 16 == 0 ? 1 : static_cast<int>(generator() % 3) - 1);
  Array array = new_array(device, dtype, shape);
  device.upload(array.view.data, bytes.data(), std::ssize(bytes), nullptr);
  return array;
}

double median(std::vector<double> values) {
  std::ranges::sort(values);
  return values[values.size() / 2];
}

}  // namespace

ColdWeights::ColdWeights(Device& device, const Shape& shape, const std::string& format,
                         std::optional<std::int64_t> group_size)
    : device_(&device) {
  make_scheme(format_named(format), shape, group_size);
  const Array values = random_matrix(device, DType::float32, shape, 1);
  copies_.push_back(quantize(values.view, format, group_size).to(device.facts.name));
  const PackedWeight& first = copies_[0].packed();
  std::vector<std::byte> bytes(first.size);
  device.download(bytes.data(), first.memory.get(), first.size, nullptr);
  for (std::int64_t i = std::min(ceil_div(4 * device.facts.cache_size, first.size), max_copies); i > 0; --i) {
    const auto copy = std::make_shared<PackedWeight>(first.shape, first.scheme, device);
    device.upload(copy->memory.get(), bytes.data(), first.size, nullptr);
    copy->magnitudes = first.magnitudes;
    copies_.emplace_back(copy);
  }
}

// The last token against the first rows, in float64.
void ColdWeights::check(const ArrayView& x, const ArrayView& y) const {
  const PackedWeight& weight = copies_[0].packed();
  const Slab slab = weight.unpack(0, std::min(tile_rows, weight.rows()));
  std::vector<float> inputs(weight.scheme.columns);
  std::vector<float> values(weight.scheme.columns);
  std::vector<float> outputs(weight.rows());
  read_row(on_host(slice(x, x.shape[0] - 1, 1), nullptr).view, 0, inputs);
  read_row(on_host(slice(y, y.shape[0] - 1, 1), nullptr).view, 0, outputs);
  for (std::int64_t row = 0; row < slab.rows; ++row) {
    decode_row(weight.scheme, slab, row, values);
    double sum = 0;
    double squares = 0;
    for (std::size_t k = 0; k < values.size(); ++k) {
      const double product = static_cast<double>(inputs[k]) * values[k];
      sum += product;
      squares += product * product;
    }
    if (!(std::abs(outputs[row] - sum) <= std::abs(sum) / 128 + std::sqrt(squares) * tolerance)) {
      throw system_error("the matmul on {} is wrong: output {} is {} but should be {}", device_->facts.name, row,
                         outputs[row], sum);
    }
  }
}

std::vector<double> ColdWeights::compare(std::span<const GpuPlan> plans, std::int64_t tokens, DType dtype) const {
  const Shape& shape = copies_[0].shape();
  const Array x = random_matrix(*device_, dtype, {tokens, shape[1]}, shape[1]);
  const Array y = new_array(*device_, dtype, {tokens, shape[0]});
  cpu::parallel_for(std::ssize(plans),
                    [&](std::int64_t i) { matmul(x.view, copies_[0], y.view, {}, &plans[i]); });  // compiles them
  const std::vector<std::byte> blank(shape[0] * size_of(dtype));
  for (const GpuPlan& plan : plans) {
    device_->upload(slice(y.view, tokens - 1, 1).data, blank.data(), std::ssize(blank), nullptr);
    matmul(x.view, copies_[0], y.view, {}, &plan);
    check(x.view, y.view);
  }
  // With many tokens a weight's first read no longer counts, and a few calls do.
  const std::size_t calls = tokens > 256 ? 3 : std::clamp<std::size_t>(copies_.size(), 8, 64);
  std::vector<std::vector<double>> seconds(plans.size());
  for (int round = 0; round < 3; ++round) {
    for (std::size_t i = 0; i < plans.size(); ++i) {
      const auto enqueue = [&](Stream stream) {
        for (std::size_t call = 0; call < calls; ++call)
          matmul(x.view, copies_[call % copies_.size()], y.view, {.stream = stream}, &plans[i]);
      };
      seconds[i].push_back(device_->time(enqueue) / static_cast<double>(calls));
    }
  }
  std::vector<double> medians(plans.size());
  std::ranges::transform(seconds, medians.begin(), median);
  return medians;
}

ColdWeights::Times ColdWeights::measure(std::int64_t tokens, DType dtype,
                                        std::optional<Activations> activations) const {
  const Shape& shape = copies_[0].shape();
  const Array x = random_matrix(*device_, dtype, {tokens, shape[1]}, shape[1]);
  const Array y = new_array(*device_, dtype, {tokens, shape[0]});
  const std::function<void(Stream)> multiply = [&](Stream stream) {
    for (const Weight& weight : copies_) matmul(x.view, weight, y.view, {.activations = activations, .stream = stream});
  };
  const Array exact = ternary_matrix(*device_, dtype, x.view.shape);
  matmul(exact.view, copies_[0], y.view, {.activations = activations});
  check(exact.view, y.view);
  multiply(nullptr);

  const bool on_gpu = device_->facts.target.family != Family::cpu && !device_->facts.target.has("on_cpu");
  const Executable& reader = device_->executable(read_request(on_gpu));
  const Array sums = new_array(*device_, DType::uint32, {std::int64_t{16} * device_->facts.processors});
  std::vector<std::function<void(Stream)>> contenders{multiply};
  // Blocks for each processor, and the streams that each reads on a CPU.
  using Readers = std::vector<std::pair<std::int64_t, std::int64_t>>;
  const Readers readers = on_gpu ? Readers{{1, 0}, {2, 0}, {4, 0}, {8, 0}, {16, 0}}
                                 : Readers{{4, 1}, {2, 8}, {4, 4}, {16, 2}, {16, 4}, {16, 8}};
  for (const auto& [blocks, streams] : readers) {
    contenders.emplace_back([&, blocks = blocks, streams = streams](Stream stream) {
      const ArrayView block_sums = slice(sums.view, 0, device_->facts.processors * blocks);
      for (const Weight& weight : copies_) {
        const ArrayView words = view_on(*device_, weight.packed().memory.get(), DType::uint32, {size() / 4});
        reader.run({{words, true}, block_sums, streams}, stream);
      }
    });
  }
  std::vector<std::vector<double>> seconds(contenders.size());
  for (int round = 0; round < rounds; ++round) {  // interleaved, so that a slow spell hits them all alike
    for (std::size_t i = 0; i < contenders.size(); ++i)
      seconds[i].push_back(device_->time(contenders[i]) / static_cast<double>(copies_.size()));
  }
  return {median(seconds[0]), median(std::ranges::min(std::span(seconds).subspan(1), {}, median))};
}

}  // namespace bitlathe::cli
