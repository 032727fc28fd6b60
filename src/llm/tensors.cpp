#include "llm/tensors.hpp"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>

#include "base/support/error.hpp"
#include "base/types/array_view.hpp"
#include "base/types/coded_source.hpp"
#include "base/types/dtype.hpp"
#include "checkpoints/choice.hpp"
#include "runtime/arrays.hpp"
#include "weights/residency.hpp"

namespace bitlathe::llm {
namespace {

// No format is wider than 16 bits, so float32 is rounded to float16.
WeightSource float_source(const std::string& name, const checkpoints::Entry& entry,
                          const std::optional<std::string>& format, bool is_transposed) try {
  Array array = open_array(entry);
  if (is_transposed && array.view.shape.size() == 3) array = dense_copy(with_axes_swapped(array.view, 1, 2));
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
         a.sub_scales == b.sub_scales && a.grid == b.grid && a.g_idx == b.g_idx && a.groups == b.groups;
}

}  // namespace

std::string Projection::of_expert(std::int64_t number) const {
  return std::string(name).replace(name.find("{}"), 2, std::to_string(number));
}

TensorReader::TensorReader(const checkpoints::Entries& entries, const Device::Facts& facts, Device* device)
    : entries_(&entries), facts_(&facts), device_(device) {}

bool TensorReader::has(const std::string& module) const {
  return entries_->contains(module) || entries_->contains(module + ".weight");
}

std::int64_t TensorReader::packed_size(const LinearSource& source) const {
  const int float_bits = source.format ? format_named(*source.format).bits : 16;
  std::int64_t size = 0;
  for (const Projection& projection : source.projections) {
    const bool is_apart = projection.has_experts_apart();
    const std::string module = is_apart ? projection.of_expert(0) : projection.name;
    if (!has(module)) continue;
    const checkpoints::Entry& entry = entries_->at(weight_name(module));
    size += (entry.open ? entry.stored_size() : element_count(entry.array.view.shape) * float_bits / 8) *
            (is_apart ? source.experts : 1);
  }
  return size;
}

Shape TensorReader::columns_by_group(const std::string& module) const {
  const auto found = entries_->find(module);
  if (found == entries_->end() || !found->second.open) return {};
  const Scheme scheme = describe_weight(module, found->second).scheme;
  if (scheme.g_idx.empty()) return {};
  std::vector<std::int32_t> columns = Packing(scheme, facts_->target).source_columns(scheme);
  std::erase(columns, -1);  // the padding
  return {columns.begin(), columns.end()};
}

const checkpoints::Entries::value_type& TensorReader::take(const std::string& name) {
  const auto found = entries_->find(name);
  if (found == entries_->end())
    throw value_error("the checkpoint has no tensor '{}', which its config calls for", name);
  const std::scoped_lock lock(mutex_);
  read_.insert(name);
  return *found;
}

std::vector<float> TensorReader::floats(const std::string& name, const Shape& shape) {
  const checkpoints::Entry& entry = take(name).second;
  if (entry.open || entry.array.view.shape != shape || !is_float(entry.array.view.dtype)) {
    throw value_error("'{}' in '{}' is {} {}, but the config calls for {} floats", name, entry.file, entry.kind,
                      bracketed(entry.array.view.shape), shape.size() > 1 ? bracketed(shape) : text("{}", shape[0]));
  }
  std::vector<float> values(element_count(shape));
  read_row(checked(name, reshaped(open_array(entry).view, {std::ssize(values)})), 0, values);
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

std::string TensorReader::weight_name(const std::string& module) const {
  return entries_->contains(module) ? module : module + ".weight";
}

// A stack that is no module has NAME_bias, where a module has NAME.bias.
std::string TensorReader::bias_name(const std::string& module) const {
  return module + (entries_->contains(module + "_bias") ? "_bias" : ".bias");
}

TensorReader::Piece TensorReader::stored_piece(const std::string& module, const Shape& shape, bool needs_bias,
                                               const LinearSource& source) {
  const auto& [name, entry] = take(weight_name(module));
  Piece piece{entry.open ? open_weight(name, entry)
                         : float_source(name, entry, source.format, source.has_floats_transposed && name == module),
              {}};
  if (piece.weight.shape != shape) {
    throw value_error("'{}' in '{}' has shape {}, but the config calls for {}", name, entry.file,
                      bracketed(piece.weight.shape), bracketed(shape));
  }
  const std::string bias = bias_name(module);
  if (needs_bias || entries_->contains(bias)) piece.bias = floats(bias, {shape.begin(), shape.end() - 1});
  return piece;
}

TensorReader::Piece TensorReader::piece_of(const Projection& projection, const LinearSource& source) {
  Shape shape{projection.rows, source.columns};
  if (projection.has_experts_apart()) {
    std::vector<WeightSource> experts;
    std::vector<float> bias;
    for (std::int64_t number = 0; number < source.experts; ++number) {
      Piece expert = stored_piece(projection.of_expert(number), shape, projection.needs_bias || !bias.empty(), source);
      experts.push_back(std::move(expert.weight));
      if (!expert.bias.empty()) bias.resize(number * projection.rows);
      bias.insert(bias.end(), expert.bias.begin(), expert.bias.end());
    }
    try {
      return {stacked(std::move(experts)), bias};
    } catch (const Error& error) {
      throw value_error("'{}' and the experts after it must have one format and no act-order: {}",
                        projection.of_expert(0), error.what());
    }
  }
  if (source.experts > 0) shape.insert(shape.begin(), source.experts);
  Piece piece = stored_piece(projection.name, shape, projection.needs_bias, source);
  if (!source.column_order.empty()) piece.weight = with_columns_moved(piece.weight, source.column_order);
  if (!projection.order) return piece;
  Piece moved{with_rows_moved(piece.weight, projection.order), piece.bias};
  for (std::int64_t row = 0; row < std::ssize(piece.bias); ++row) moved.bias[row] = piece.bias[projection.order(row)];
  return moved;
}

std::vector<TensorReader::Piece> TensorReader::joined(const std::vector<Piece>& pieces) {
  std::vector<Piece> results;
  for (auto next = pieces.begin(); next != pieces.end();) {
    std::vector<WeightSource> run;
    std::vector<float> bias;
    for (; next != pieces.end() && (run.empty() || share_a_scheme(run[0].scheme, next->weight.scheme)); ++next) {
      run.push_back(next->weight);
      bias.insert(bias.end(), next->bias.begin(), next->bias.end());
    }
    results.push_back({run.size() > 1 ? bitlathe::joined(run) : run[0], bias});
  }
  return results;
}

std::vector<TensorReader::Piece> TensorReader::gated(std::vector<Piece> pieces) {
  if (pieces.size() == 1) {
    const auto [weight, bias] = pieces[0];
    pieces = {{shard_of(weight, -2, 0, 2), {}}, {shard_of(weight, -2, 1, 2), {}}};
    for (std::int64_t i = 0; i < std::ssize(bias); ++i) pieces[i / (weight.rows() / 2) % 2].bias.push_back(bias[i]);
  }
  const Piece& gate = pieces[0];
  const Piece& up = pieces[1];
  if (!share_a_scheme(gate.weight.scheme, up.weight.scheme)) return pieces;
  std::vector<float> bias;
  for (std::size_t i = 0; i < gate.bias.size(); ++i) bias.insert(bias.end(), {gate.bias[i], up.bias[i]});
  return {{interleaved({gate.weight, up.weight}), bias}};
}

Weight TensorReader::weight_of(const WeightSource& source, const std::string& name, tiers::Store* store) {
  if (device_ == nullptr) return described_for(*facts_, source, source.shape);
  if (store == nullptr) return packed_on(*device_, source);
  const auto weight = (source.shape.size() == 3 ? stored_apart : stored_whole)(*store, name, *device_, source);
  const std::scoped_lock lock(mutex_);
  return Weight(stored_.emplace_back(weight));
}

Linear TensorReader::linear(const LinearSource& source, tiers::Store* store) {
  std::vector<Piece> pieces;
  for (const Projection& projection : source.projections) pieces.push_back(piece_of(projection, source));
  if (std::ranges::any_of(pieces, [](const Piece& piece) { return !piece.bias.empty(); })) {
    for (Piece& piece : pieces) piece.bias.resize(element_count(piece.weight.shape) / source.columns);
  }
  Linear linear;
  for (const auto& [weight, bias] : source.interleaves ? gated(pieces) : joined(pieces)) {
    linear.parts.push_back(
        {weight_of(weight, source.projections[0].name, store),
         bias.empty() ? std::nullopt : std::optional(placed(bias, {weight.shape.begin(), weight.shape.end() - 1}))});
  }
  return linear;
}

void TensorReader::claim(const LinearSource& source) {
  for (const Projection& projection : source.projections) {
    for (std::int64_t i = 0; i < (projection.has_experts_apart() ? source.experts : 1); ++i) {
      const std::string module = projection.has_experts_apart() ? projection.of_expert(i) : projection.name;
      take(weight_name(module));
      if (projection.needs_bias || entries_->contains(bias_name(module))) take(bias_name(module));
    }
  }
}

void TensorReader::check_all_read(const std::vector<std::string>& unused, const checkpoints::Audit& audit) const {
  for (const auto& [name, entry] : *entries_) {
    if (!read_.contains(name) && !checkpoints::matches_any(name, unused) &&
        !checkpoints::only_rounds_activations(name, entry))
      audit.refuse(name, text("'{}' has the tensor '{}'", entry.file, name));
  }
}

}  // namespace bitlathe::llm
