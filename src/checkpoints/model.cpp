#include "checkpoints/model.hpp"

#include <algorithm>
#include <array>
#include <utility>

#include "base/support/error.hpp"
#include "base/types/array_view.hpp"

namespace bitlathe::checkpoints {
namespace {

using Named = std::vector<std::pair<std::string, Entry>>;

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

}  // namespace

std::string as_model(Checkpoint& checkpoint, const Audit& audit) {
  if (checkpoint.metadata) translate_gguf(checkpoint, audit);
  if (!checkpoint.config) throw value_error("a model is a folder with a config.json, or a GGUF file");
  if (!checkpoint.metadata && is_there(checkpoint.folder / "adapter_config.json"))
    audit.refuse("adapter_config.json", text("'{}' has an adapter of PEFT's", checkpoint.folder.string()));
  stack_experts(checkpoint.entries);
  return checkpoint.config.text_form();
}

}  // namespace bitlathe::checkpoints
