#include "checkpoints/mlx_model.hpp"

#include <utility>

#include "base/types/array_view.hpp"
#include "checkpoints/rearranged.hpp"

namespace bitlathe::checkpoints {
namespace {

// MLX has a stack for each projection, as GGUF does, in a module of its own.
void rename_experts(Entries& entries) {
  Entries renamed;
  for (auto& [name, entry] : entries) {
    std::string ours = name;
    for (const std::string_view theirs : {".switch_mlp.", ".experts.switch_glu."}) {
      if (const std::size_t place = ours.find(theirs); place != std::string::npos)
        ours.replace(place, theirs.size(), ".experts.");
    }
    add_entry(renamed, std::move(ours), std::move(entry));
  }
  entries = std::move(renamed);
}

// In Qwen's models with linear attention it turns the convolutions, and adds the 1 to each norm that multiplies by
// 1 + weight. Only the first shows that it did the second.
void restore_linear_attention(Entries& entries) {
  bool is_converted = false;
  for (auto& [name, entry] : entries) {
    ArrayView& view = entry.array.view;
    if (!name.ends_with("linear_attn.conv1d.weight") || view.shape.size() != 3 || view.shape[1] == 1) continue;
    if (view.shape[2] != 1) continue;
    std::swap(view.shape[1], view.shape[2]);
    view.strides = row_major_strides(view.shape);
    is_converted = true;
  }
  for (auto& [name, entry] : entries) {
    if (is_converted && name.ends_with("norm.weight") && !name.ends_with("linear_attn.norm.weight"))
      map_floats(name, entry, [](float weight) { return weight - 1; });
  }
}

}  // namespace

void translate_mlx(Entries& entries) {
  rename_experts(entries);
  restore_linear_attention(entries);
}

}  // namespace bitlathe::checkpoints
