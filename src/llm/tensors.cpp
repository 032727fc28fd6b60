#include "llm/tensors.hpp"

#include <algorithm>
#include <cmath>
#include <cstring>

#include <bit>
#include "base/support/error.hpp"
#include "base/types/array_view.hpp"
#include "base/types/coded_source.hpp"
#include "base/types/dtype.hpp"
#include "checkpoints/choice.hpp"
#include "runtime/arrays.hpp"

namespace bitlathe::llm {
namespace {

// No format is wider than 16 bits, so float32 is rounded to float16.
WeightSource float_source(const std::string& name, const checkpoints::Entry& entry,
                          const std::optional<std::string>& format) try {
  const Array array = open_array(entry);
  const ArrayView& view = array.view;
  if (!is_float(view.dtype) || size_of(view.dtype) < 2)
    throw value_error("it is {}, with no scales", name_of(view.dtype));
  if (format || size_of(view.dtype) > 2) return source_of(quantize(view, format.value_or("float16")));
  return coded_source(view.shape, make_scheme(format_named(name_of(view.dtype)), view.shape, std::nullopt), {},
                      [array](std::int64_t first_row, std::span<Code> codes) {
                        std::memcpy(codes.data(), row_address(array.view, first_row), codes.size_bytes());
                      });
} catch (const Error& error) {
  throw Error(error.kind(), text("'{}' in '{}': {}", name, entry.file, error.what()));
}

// Whether they can be one weight that takes no more bytes than both.
bool share_a_scheme(const Scheme& a, const Scheme& b) {
  return a.format.name == b.format.name && a.group_size == b.group_size && a.tables == b.tables &&
         a.sub_scales == b.sub_scales && a.g_idx == b.g_idx && a.groups == b.groups;
}

}  // namespace

TensorReader::TensorReader(const checkpoints::Entries& entries, const Device::Facts& facts, Device* device)
    : entries_(&entries), facts_(&facts), device_(device) {}

bool TensorReader::has(const std::string& module) const {
  return entries_->contains(module) || entries_->contains(module + ".weight");
}

std::int64_t TensorReader::packed_size(const std::string& module, int float_bits) const {
  if (!has(module)) return 0;
  const checkpoints::Entry& entry = entries_->at(entries_->contains(module) ? module : module + ".weight");
  return entry.open ? entry.stored_size() : element_count(entry.array.view.shape) * float_bits / 8;
}

const checkpoints::Entries::value_type& TensorReader::take(const std::string& name) {
  const auto found = entries_->find(name);
  if (found == entries_->end())
    throw value_error("the checkpoint has no tensor '{}', which its config calls for", name);
  const std::scoped_lock lock(mutex_);
  read_.insert(name);
  return *found;
}

std::vector<float> TensorReader::floats(const std::string& name, std::int64_t count) {
  const checkpoints::Entry& entry = take(name).second;
  if (entry.open || entry.array.view.shape != Shape{count} || !is_float(entry.array.view.dtype)) {
    throw value_error("'{}' in '{}' is {} {}, but the config calls for {} floats", name, entry.file, entry.kind,
                      bracketed(entry.array.view.shape), count);
  }
  std::vector<float> values(count);
  read_row(checked(name, open_array(entry).view), 0, values);
  if (!std::ranges::all_of(values, [](float value) { return std::isfinite(value); }))
    throw value_error("'{}' in '{}' holds a number that is not finite", name, entry.file);
  return values;
}

Array TensorReader::placed(std::span<const float> values, Shape shape) const {
  const Buffer memory = device_ != nullptr ? device_->allocate(std::ssize(values) * 4) : nullptr;
  if (memory) device_->upload(memory.get(), values.data(), std::ssize(values) * 4, device_->thread_stream());
  Shape strides = row_major_strides(shape);
  void* const address = memory ? memory.get() : std::bit_cast<void*>(std::intptr_t{256});  // which nothing reads
  return {{address, DType::float32, std::move(shape), std::move(strides), facts_->memory}, memory};
}

std::vector<TensorReader::Source> TensorReader::sources_of(std::span<const Projection> projections,
                                                           std::int64_t columns,
                                                           const std::optional<std::string>& format) {
  std::vector<Source> sources;
  for (const auto& [module, rows, needs_bias] : projections) {
    const auto& [name, entry] = take(entries_->contains(module) ? module : module + ".weight");
    Source& source =
        sources.emplace_back(Source{entry.open ? open_weight(name, entry) : float_source(name, entry, format), {}});
    if (source.weight.shape != Shape{rows, columns}) {
      throw value_error("'{}' in '{}' has shape {}, but the config calls for [{}, {}]", name, entry.file,
                        bracketed(source.weight.shape), rows, columns);
    }
    if (needs_bias || entries_->contains(module + ".bias")) source.bias = floats(module + ".bias", rows);
  }
  if (std::ranges::any_of(sources, [](const Source& source) { return !source.bias.empty(); })) {
    for (Source& source : sources) source.bias.resize(source.weight.rows());
  }
  return sources;
}

Linear::Part TensorReader::part_of(const Source& source) const {
  return {device_ != nullptr ? packed_on(*device_, source.weight)
                             : described_for(*facts_, source.weight, source.weight.shape),
          source.bias.empty() ? std::nullopt : std::optional(placed(source.bias, {std::ssize(source.bias)}))};
}

Linear TensorReader::joined(std::span<const Projection> projections, std::int64_t columns,
                            const std::optional<std::string>& format) {
  const std::vector<Source> sources = sources_of(projections, columns, format);
  Linear linear;
  for (auto next = sources.begin(); next != sources.end();) {
    std::vector<WeightSource> run;
    std::vector<float> bias;
    for (; next != sources.end() && (run.empty() || share_a_scheme(run[0].scheme, next->weight.scheme)); ++next) {
      run.push_back(next->weight);
      bias.insert(bias.end(), next->bias.begin(), next->bias.end());
    }
    linear.parts.push_back(part_of({run.size() > 1 ? bitlathe::joined(run) : run[0], bias}));
  }
  return linear;
}

Linear TensorReader::gated(std::span<const Projection> projections, std::int64_t columns,
                           const std::optional<std::string>& format) {
  std::vector<Source> sources = sources_of(projections, columns, format);
  if (sources.size() == 1) {
    const auto [weight, bias] = sources[0];
    const auto middle = bias.begin() + std::ssize(bias) / 2;
    sources = {{shard_of(weight, 0, 0, 2), {bias.begin(), middle}}, {shard_of(weight, 0, 1, 2), {middle, bias.end()}}};
  }
  const Source& gate = sources[0];
  const Source& up = sources[1];
  if (!share_a_scheme(gate.weight.scheme, up.weight.scheme)) return {{part_of(gate), part_of(up)}};
  std::vector<float> bias;
  for (std::size_t i = 0; i < gate.bias.size(); ++i) bias.insert(bias.end(), {gate.bias[i], up.bias[i]});
  return {{part_of({interleaved({gate.weight, up.weight}), bias})}};
}

void TensorReader::check_all_read(const std::vector<std::string>& unused, const checkpoints::Audit& audit) const {
  for (const auto& [name, entry] : *entries_) {
    if (!read_.contains(name) && !checkpoints::matches_any(name, unused))
      audit.refuse(name, text("'{}' has the tensor '{}'", entry.file, name));
  }
}

}  // namespace bitlathe::llm
