#include "checkpoints/rotations.hpp"

#include <fnmatch.h>

#include <algorithm>
#include <cmath>
#include <mutex>
#include <set>

#include "base/support/error.hpp"
#include "base/types/array_view.hpp"
#include "base/types/coded_source.hpp"
#include "base/types/hadamard.hpp"
#include "base/types/small_floats.hpp"
#include "checkpoints/choice.hpp"
#include "checkpoints/rearranged.hpp"

namespace bitlathe::checkpoints {
namespace {

// What multiplies each row of a weight, or each column.
struct Side {
  std::shared_ptr<const Rotation> rotation;
  bool transposes = false;
};

struct Sides {
  Side input;
  Side output;
};

std::vector<Code> rotated_halves(const WeightSource& source, const Sides& sides) {
  const std::int64_t rows = source.rows();
  const std::int64_t columns = source.scheme.columns;
  std::vector<float> values(rows * columns);
  for (std::int64_t first = 0; first < rows; first += 64) {
    const Slab slab = source.slab(first, std::min<std::int64_t>(64, rows - first));
    for (std::int64_t i = 0; i < slab.rows; ++i) {
      const std::span row = std::span(values).subspan((first + i) * columns, columns);
      decode_row(source.scheme, slab, i, row);
      if (sides.input.rotation) sides.input.rotation->apply(row, sides.input.transposes);
    }
  }
  std::vector<float> column(rows);
  for (std::int64_t k = 0; k < columns && sides.output.rotation; ++k) {
    for (std::int64_t row = 0; row < rows; ++row) column[row] = values[row * columns + k];
    sides.output.rotation->apply(column, sides.output.transposes);
    for (std::int64_t row = 0; row < rows; ++row) values[row * columns + k] = column[row];
  }
  if (!std::ranges::all_of(values, [](float value) { return std::abs(value) <= 65504; }))
    throw value_error("its rotated values do not fit in float16");
  std::vector<Code> halves(values.size());
  std::ranges::transform(values, halves.begin(), [](float value) { return to_float16(value); });
  return halves;
}

// A column needs every row, so the first slab that is asked for computes them all.
WeightSource rotated(const WeightSource& source, const Sides& sides) {
  const auto state = std::make_shared<std::pair<std::mutex, std::vector<Code>>>();
  return coded_source(source.shape, make_scheme(format_named("float16"), source.shape, std::nullopt), {},
                      [=](std::int64_t first_row, std::span<Code> codes) {
                        const std::scoped_lock lock(state->first);
                        if (state->second.empty()) state->second = rotated_halves(source, sides);
                        std::copy_n(&state->second[first_row * source.scheme.columns], codes.size(), codes.begin());
                      });
}

// Only what a shell pattern can say, as a regular expression can take any time.
std::string shell_pattern(const Settings& target) {
  const std::string given = target.string();
  std::string pattern;
  std::string_view rest = std::string_view(given).substr(given.starts_with("re:^") ? 4 : 3);
  while (!rest.empty() && rest != "$") {
    const bool is_pair = rest.starts_with(".*") || rest.starts_with("\\.");
    if (!is_pair && std::string_view("\\^$*+?()[]{}|").find(rest[0]) != std::string_view::npos)
      throw target.refusal("a rotation's pattern may have only names, '.', '.*' and '$'");
    pattern += is_pair ? rest[1] : rest[0] == '.' ? '?' : rest[0];
    rest.remove_prefix(is_pair ? 2 : 1);
  }
  return rest.empty() ? pattern + "*" : pattern;
}

bool is_listed(const std::string& module, const Settings& targets) {
  const std::string type = module.find("embed") != std::string::npos ? "Embedding" : "Linear";
  return std::ranges::any_of(targets.items(), [&](const Settings& target) {
    const std::string name = target.string();
    return name.starts_with("re:") ? fnmatch(shell_pattern(target).c_str(), module.c_str(), 0) == 0
                                   : name == module || name == type;
  });
}

class Rotations {
 public:
  explicit Rotations(Entries& entries) : entries_(&entries) {}

  // GPTQModel rotates the input of each layer's last matmul. False if there is none.
  bool add_quarot(const Settings& setting) {
    std::map<std::int64_t, std::shared_ptr<const Rotation>> by_size;
    for (const auto& [name, entry] : *entries_) {
      if (!entry.open || !name.ends_with("mlp.down_proj")) continue;
      const std::int64_t size = describe_weight(name, entry).scheme.columns;
      if (!by_size.contains(size)) by_size[size] = needed(Rotation::of_quarot(size), setting, size);
      sides_[name].input = {by_size[size], true};
    }
    return !by_size.empty();
  }

  // A scheme has one matrix for each size, which is stored under one of its layers or under all.
  void take_matrices(const Settings& scheme) {
    std::vector<std::string> names;
    for (const char* place : {"input", "output", "q_attn", "k_cache"})
      names.push_back(text("{}_{}.weight", scheme.key(), place));
    std::erase_if(*entries_, [&](const Entries::value_type& named) {
      const Shape& shape = named.second.array.view.shape;
      if (named.second.open || !matches_any(named.first, names)) return false;
      if (shape.size() != 2 || shape[0] != shape[1] || shape[0] == 0)
        throw value_error("'{}' is no square matrix", named.first);
      if (std::shared_ptr<const Rotation>& known = matrices_[{scheme.key(), shape[0]}]; !known) {
        const Array array = open_array(named.second);
        std::vector<float> values(shape[0] * shape[0]);
        for (std::int64_t row = 0; row < shape[0]; ++row)
          read_row(array.view, row, std::span(values).subspan(row * shape[0], shape[0]));
        known = needed(Rotation::of_signs(values, shape[0]), scheme, shape[0]);
      }
      return true;
    });
  }

  // What was applied to the weights themselves needs nothing, nor does one rotation of both queries and keys.
  void add_transform(const Settings& scheme) {
    std::map<std::string, int> queries_less_keys;  // by what else a use says
    for (const Settings& use : scheme["apply"].items()) {
      const std::string place =
          use["location"].one_of({"weight_input", "weight_output", "input", "output", "q_attn", "k_cache"});
      if (place.starts_with("weight")) continue;
      scheme["type"].one_of({"hadamard", "random-hadamard"});
      for (const char* key : {"randomize", "requires_grad"}) {
        if (scheme[key].flag(false)) throw scheme[key].refusal("such a rotation at run time is not supported");
      }
      if (place.ends_with("put")) {
        add_uses(scheme, use, place == "input");
      } else {
        const std::string rest =
            text("{}{}{}", use["targets"].text_form(), use["ignore"].text_form(), use["inverse"].flag(false));
        queries_less_keys[rest] += place == "q_attn" ? 1 : -1;
      }
    }
    if (std::ranges::any_of(queries_less_keys, [](const auto& count) { return count.second != 0; }))
      throw scheme["apply"].refusal("queries and keys must be rotated alike");
  }

  void fold() {
    for (const auto& [name, sides] : sides_) {
      Entry& entry = entries_->at(name);
      entry.open = [open = entry.open, both = sides] { return rotated(open(), both); };
      if (const auto bias = entries_->find(name + ".bias"); sides.output.rotation && bias != entries_->end()) {
        std::vector<float> values = floats_of(bias->first, bias->second);
        if (std::ssize(values) % sides.output.rotation->size() != 0)
          throw value_error("'{}' does not suit its layer", bias->first);
        sides.output.rotation->apply(values, sides.output.transposes);
        const Array array = dense_copy(checked(bias->first, {values.data(), DType::float32, {std::ssize(values)}}));
        bias->second = {bias->second.file, "float32", {}, array};
      }
    }
  }

 private:
  static std::shared_ptr<const Rotation> needed(std::optional<Rotation> found, const Settings& setting,
                                                std::int64_t size) {
    if (!found) throw setting.refusal(text("its Hadamard matrix of size {} is missing or not known", size));
    return std::make_shared<const Rotation>(std::move(*found));
  }

  void add_uses(const Settings& scheme, const Settings& use, bool is_input) {
    std::set<std::string> modules{"lm_head"};  // which has no tensor if it is tied
    for (const auto& [name, entry] : *entries_) {
      const bool is_matrix = name.ends_with(".weight") && entry.array.view.shape.size() == 2;
      if (entry.open || is_matrix) modules.insert(entry.open ? name : name.substr(0, name.rfind('.')));
    }
    for (const std::string& module : modules) {
      if (!is_listed(module, use["targets"]) || is_listed(module, use["ignore"])) continue;
      const auto found = entries_->find(module);
      if (found == entries_->end() || found->second.experts > 0 || module.find("embed") != std::string::npos)
        throw use["targets"].refusal(text("'{}' is no quantized linear layer", module));
      const std::int64_t extent = describe_weight(module, found->second).shape[is_input ? 1 : 0];
      const std::int64_t size = scheme["head_dim"].integer(extent);
      if (size < 1 || extent % size != 0) throw scheme["head_dim"].refusal(text("'{}' has {} there", module, extent));
      std::shared_ptr<const Rotation>& rotation = matrices_[{scheme.key(), size}];
      if (!rotation)
        rotation = needed(scheme["type"].word() == "hadamard" ? Rotation::sylvester(size) : std::nullopt, scheme, size);
      Side& side = is_input ? sides_[module].input : sides_[module].output;
      if (side.rotation) throw use.refusal(text("'{}' has another rotation there", module));
      side = {rotation, use["inverse"].flag(false) == is_input};  // x T W' is x (W T')', and x W' T is x (T' W)'
    }
  }

  Entries* entries_;
  std::map<std::string, Sides> sides_;
  std::map<std::pair<std::string, std::int64_t>, std::shared_ptr<const Rotation>> matrices_;
};

}  // namespace

void fold_rotations(Entries& entries, const Quantization& quantization, const Audit& audit) {
  Rotations rotations(entries);
  if (const Settings rotation = quantization.rotation; rotation && !rotations.add_quarot(rotation))
    audit.refuse("rotation", rotation.description() + ", with no layer mlp.down_proj");
  if (quantization.method == "compressed-tensors") {
    const std::vector<Settings> schemes = quantization.config["transform_config"]["config_groups"].items();
    for (const Settings& scheme : schemes) rotations.take_matrices(scheme);
    for (const Settings& scheme : schemes) rotations.add_transform(scheme);
  }
  rotations.fold();
}

}  // namespace bitlathe::checkpoints
