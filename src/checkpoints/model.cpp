#include "checkpoints/model.hpp"

#include <algorithm>
#include <array>
#include <utility>

#include "base/support/error.hpp"
#include "base/types/array_view.hpp"
#include "checkpoints/gguf_model.hpp"
#include "checkpoints/mlx_model.hpp"

namespace bitlathe::checkpoints {
namespace {

using Named = std::vector<std::pair<std::string, Entry>>;

std::vector<std::string> names_in(const Entries& entries) {
  std::vector<std::string> names;
  for (const auto& [name, entry] : entries) names.push_back(name);
  return names;
}

// Takes "<experts>0.gate_proj", "<experts>0.up_proj", "<experts>1.gate_proj" and so on, for as long as they go.
Named take_experts(Entries& entries, const std::string& experts, std::span<const std::string_view> projections) {
  Named taken;
  for (int expert = 0;; ++expert) {
    for (const std::string_view projection : projections) {
      const std::string name = text("{}{}.{}", experts, expert, projection);
      auto node = entries.extract(entries.contains(name) ? name : name + ".weight");
      if (!node && projection == projections[0]) return taken;
      if (!node)
        throw value_error("'{}' is missing beside '{}' in '{}'", name, taken.back().first, taken.back().second.file);
      taken.emplace_back(std::move(node.key()), std::move(node.mapped()));
    }
  }
}

Array stacked_arrays(const Named& parts, std::int64_t for_each) {
  const ArrayView& first = parts[0].second.array.view;
  for (const auto& [name, entry] : parts) {
    if (entry.array.view.shape != first.shape || entry.array.view.dtype != first.dtype || first.shape.size() != 2)
      throw value_error("'{}' in '{}' must be a matrix like '{}'", name, entry.file, parts[0].first);
  }
  Array stack = host_array(first.dtype, {std::ssize(parts) / for_each, for_each * first.shape[0], first.shape[1]});
  for (auto* next = static_cast<std::byte*>(stack.view.data); const auto& [name, entry] : parts) {
    next = std::copy_n(static_cast<const std::byte*>(open_array(entry).view.data), bytes_of(first), next);
  }
  return stack;
}

Entry with_bytes_of(std::span<const Named::value_type> parts) {
  Entry entry{parts[0].second.file, parts[0].second.kind, {}};
  for (const auto& [name, part] : parts)
    entry.stored.insert(entry.stored.end(), part.stored.begin(), part.stored.end());
  return entry;
}

// Each run of `for_each` parts is one expert's.
Entry stack_of(Named given, std::int64_t for_each) {
  const auto parts = std::make_shared<const Named>(std::move(given));
  const auto& [first_name, first] = parts->front();
  for (const auto& [name, entry] : *parts) {
    if (static_cast<bool>(entry.open) != static_cast<bool>(first.open))
      throw value_error("only one of '{}' and '{}' in '{}' is quantized", first_name, name, entry.file);
  }
  if (!first.open) return {first.file, first.kind, {}, stacked_arrays(*parts, for_each)};
  Entry stack = with_bytes_of(*parts);
  stack.experts = std::ssize(*parts) / for_each;
  stack.expert = [parts, for_each](std::int64_t number) {
    const auto pieces = std::span(*parts).subspan(number * for_each, for_each);
    Entry expert = with_bytes_of(pieces);
    expert.open = [parts, pieces] {
      std::vector<WeightSource> sources;
      for (const auto& [name, entry] : pieces) sources.push_back(loaded_weight(name, entry));
      return sources.size() > 1 ? joined(std::move(sources)) : sources[0];
    };
    return expert;
  };
  stack.open = [count = stack.experts, expert = stack.expert] {
    std::vector<WeightSource> experts(count);
    for (std::int64_t number = 0; number < count; ++number) experts[number] = expert(number).open();
    return stacked(std::move(experts));
  };
  return stack;
}

void stack_experts(Entries& entries) {
  constexpr std::string_view first_expert = ".experts.0.";
  constexpr std::array<std::array<std::string_view, 3>, 2> namings{
      {{"gate_proj", "up_proj", "down_proj"}, {"w1", "w3", "w2"}}};
  std::vector<std::string> layers;
  for (const auto& [name, entry] : entries) {
    const std::size_t place = name.find(first_expert);
    if (place != std::string::npos) layers.push_back(name.substr(0, place) + ".experts.");
  }
  for (const std::string& experts : layers) {
    for (const std::span<const std::string_view> names : namings) {
      Named first = take_experts(entries, experts, names.first(2));
      if (first.empty()) continue;
      add_entry(entries, experts + "gate_up_proj", stack_of(std::move(first), 2));
      if (Named second = take_experts(entries, experts, names.last(1)); !second.empty())
        add_entry(entries, experts + "down_proj", stack_of(std::move(second), 1));
    }
  }
}

// Of two stacks, or of their biases: each expert's gate and then its up, or a row of each in turn.
Entry joined_stacks(const Named& parts, bool interleaves) {
  const auto& [name, gate] = parts[0];
  const auto& [other, up] = parts[1];
  const ArrayView& view = gate.array.view;
  if (gate.open && up.open && gate.experts > 0 && gate.experts == up.experts) {
    Entry entry = with_bytes_of(parts);
    entry.experts = gate.experts;
    const auto opener = [interleaves](const Named& pair) {
      return [=] {
        return (interleaves ? interleaved : joined)(
            {loaded_weight(pair[0].first, pair[0].second), loaded_weight(pair[1].first, pair[1].second)});
      };
    };
    entry.open = opener(parts);
    entry.expert = [parts, opener](std::int64_t number) {
      Named pair = parts;
      for (auto& [_, part] : pair) part = part.expert(number);
      Entry expert = with_bytes_of(pair);
      expert.open = opener(pair);
      return expert;
    };
    return entry;
  }
  if (gate.open || up.open || view.shape.size() < 2 || bytes_of(view) == 0 || view.shape != up.array.view.shape ||
      view.dtype != up.array.view.dtype)
    throw value_error("'{}' and '{}' in '{}' must be stacks of one shape and type", name, other, gate.file);
  Shape shape = view.shape;
  shape[1] *= 2;
  const Array whole = host_array(view.dtype, shape);
  const std::array halves{open_array(gate), open_array(up)};
  const std::int64_t size = bytes_of(view) / view.shape[0] / (interleaves ? view.shape[1] : 1);
  for (std::int64_t run = 0; run < bytes_of(whole.view) / size; ++run) {
    std::copy_n(static_cast<const std::byte*>(halves.at(run % 2).view.data) + run / 2 * size, size,
                static_cast<std::byte*>(whole.view.data) + run * size);
  }
  return {gate.file, gate.kind, {}, whole};
}

// Joins GGUF's and MLX's stacks of gate and up, and renames STACK.weight to STACK and STACK.bias to STACK_bias.
// transformers holds gpt-oss's float stacks transposed.
void shape_stacks(Entries& entries, bool is_gpt_oss) {
  const auto is_of = [](const std::string& name, std::string_view stack) {
    return name.find(text(".experts.{}", stack)) != std::string::npos;
  };
  for (const std::string& name : names_in(entries)) {
    if (!is_of(name, "gate_proj")) continue;
    const auto renamed = [&](std::string_view to) { return std::string(name).replace(name.rfind("gate_proj"), 4, to); };
    auto up = entries.extract(renamed("up"));
    if (!up) throw value_error("'{}' is missing beside '{}' in '{}'", renamed("up"), name, entries.at(name).file);
    const Named parts{{name, std::move(entries.extract(name).mapped())}, {up.key(), std::move(up.mapped())}};
    add_entry(entries, renamed("gate_up"), joined_stacks(parts, is_gpt_oss));
  }
  for (const std::string& name : names_in(entries)) {
    if (!is_of(name, "gate_up_proj.") && !is_of(name, "down_proj.")) continue;
    Entry entry = std::move(entries.extract(name).mapped());
    if (is_gpt_oss && entry.array.view.shape.size() == 3) {
      Array stack = open_array(entry);
      std::swap(stack.view.shape[1], stack.view.shape[2]);
      std::swap(stack.view.strides[1], stack.view.strides[2]);
      entry = {entry.file, entry.kind, {}, dense_copy(stack.view)};
    }
    const std::size_t dot = name.rfind('.');
    add_entry(entries, name.substr(0, dot) + (name.ends_with(".weight") ? "" : "_" + name.substr(dot + 1)), entry);
  }
}

}  // namespace

void name_as_model(Checkpoint& checkpoint, const Audit& audit) {
  if (checkpoint.metadata) translate_gguf(checkpoint, audit);
  if (!checkpoint.config) throw value_error("a model is a folder with a config.json, or a GGUF file");
  if (!checkpoint.metadata && is_there(checkpoint.folder / "adapter_config.json"))
    audit.refuse("adapter_config.json", text("'{}' has an adapter of PEFT's", checkpoint.folder.string()));
  translate_mlx(checkpoint.entries);
}

std::string as_model(Checkpoint& checkpoint, const Audit& audit) {
  name_as_model(checkpoint, audit);
  if (checkpoint.metadata) untile_value_heads(checkpoint);
  if (checkpoint.metadata || checkpoint.config["quantization"])
    shape_stacks(checkpoint.entries, checkpoint.config["model_type"].word() == "gpt_oss");
  stack_experts(checkpoint.entries);
  return checkpoint.config.text_form();
}

}  // namespace bitlathe::checkpoints
