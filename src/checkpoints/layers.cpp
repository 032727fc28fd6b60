#include "checkpoints/layers.hpp"

#include <algorithm>
#include <array>
#include <utility>

#include "base/support/error.hpp"
#include "base/types/array_view.hpp"
#include "base/types/dtype.hpp"
#include "checkpoints/layer.hpp"
#include "checkpoints/safetensors.hpp"

namespace bitlathe::checkpoints {
namespace {

using Names = std::vector<std::string_view>;

constexpr std::array<std::string_view, 6> names_of_codes{"_weight_qdata", "codes",         "qweight",
                                                         "weight",        "weight_packed", "blocks"};

// In a stack these tensors have the experts along their first axis, and the first of them has this rank.
struct Stacking {
  Names tensors;
  std::size_t rank;
};

struct Reader {
  std::string_view kind;
  Names methods;  // the values of quant_method that it serves
  Names marks;    // a layer has one of these tensors
  Names others;   // and may have these
  WeightSource (*read)(const Layer&);
  bool (*suits)(const Layer&) = nullptr;  // tells it from the readers below it with the same marks
  Stacking stacking = {};
};

bool has_dtype(const Layer& layer, std::string_view name, DType dtype) {
  return layer.has(name) && layer.tensors.find(name)->second.kind == name_of(dtype);
}

// AWQ packs along N, and GPTQ along K.
bool is_awq(const Layer& layer) {
  if (!layer.method.empty() || !layer.has("qweight") || !layer.has("scales")) return layer.method == "awq";
  const Shape& words = layer.tensors.at("qweight").array.view.shape;
  const Shape& scales = layer.tensors.at("scales").array.view.shape;
  return words.size() == 2 && scales.size() == 2 && scales[1] == 8 * words[1];
}

const std::vector<Reader>& readers() {
  static const std::vector<Reader> all{
      {own_method,
       {},
       {".bitlathe"},
       {".codes", ".scales", ".zeros", ".offsets", ".global_scale", ".g_idx", ".bitlathe_sub_scales"},
       read_own,
       nullptr,
       {{"codes", "scales", "zeros", "offsets", "global_scale", "bitlathe_sub_scales"}, 3}},
      {"awq", {"awq"}, {".qweight", ".qzeros"}, {".scales"}, read_awq, is_awq},
      {"gptq", {"gptq"}, {".qweight", ".qzeros"}, {".scales", ".g_idx"}, read_gptq},
      {"mlx",
       {"mlx"},
       {".scales"},
       {".weight", ".biases"},
       read_mlx,
       [](const Layer& layer) { return has_dtype(layer, "weight", DType::uint32); },
       {{"weight", "scales", "biases"}, 3}},
      {"torchao",
       {"torchao"},
       {"._weight_qdata"},
       {"._weight_scale", "._weight_zero_point", "._weight_scale_and_zero", "._weight_per_tensor_scale"},
       read_torchao},
      {"quark",
       {"quark"},
       {".weight_scale"},
       {".weight", ".weight_zero_point", ".weight_scale_2"},
       read_quark,
       [](const Layer& layer) { return layer.method == "quark"; }},
      {"nvfp4",
       {"compressed-tensors", "modelopt"},
       {".weight_global_scale", ".weight_scale_2"},
       {".weight", ".weight_packed", ".weight_scale", ".weight_shape"},
       read_nvfp4},
      {"pack-quantized",
       {"compressed-tensors"},
       {".weight_packed", ".weight_shape"},
       {".weight_scale", ".weight_zero_point", ".weight_g_idx"},
       read_packed_integers},
      {"bitnet",
       {"bitnet"},
       {".weight_scale"},
       {".weight"},
       read_bitnet,
       [](const Layer& layer) { return layer.method == "bitnet"; }},
      {"scaled bytes",
       {"fp8", "fbgemm_fp8", "compressed-tensors", "modelopt"},
       {".weight_scale", ".weight_scale_inv"},
       {".weight", ".weight_zero_point", ".weight_g_idx"},
       read_scaled_bytes},
      {"bitsandbytes",
       {"bitsandbytes"},
       {".weight.absmax", ".weight.quant_state.bitsandbytes__nf4", ".weight.quant_state.bitsandbytes__fp4"},
       {".weight", ".weight.quant_map", ".weight.nested_absmax", ".weight.nested_quant_map"},
       read_bitsandbytes_4bit},
      {"bitsandbytes", {"bitsandbytes"}, {".SCB"}, {".weight", ".weight_format"}, read_bitsandbytes_8bit},
      {"mxfp4",
       {"mxfp4"},
       {"_blocks", ".blocks"},
       {"_scales", ".scales"},
       read_mxfp4,
       [](const Layer& layer) { return has_dtype(layer, "blocks", DType::uint8); },
       {{"blocks", "scales"}, 4}},
  };
  return all;
}

// A file with one layer may leave out its name, and the dot.
std::string tensor_name(const std::string& layer, std::string_view suffix) {
  return layer + std::string(suffix.substr(layer.empty() ? 1 : 0));
}

std::vector<std::string> marked_layers(const Entries& entries, const Reader& reader) {
  std::vector<std::string> names;
  for (const auto& [name, entry] : entries) {
    for (const std::string_view mark : reader.marks) {
      if (!entry.open && (name.ends_with(mark) || name == mark.substr(1)))
        names.push_back(name.substr(0, name.size() - std::min(mark.size(), name.size())));
    }
  }
  return names;
}

// 0 for a matrix.
std::int64_t experts_in(const Layer& layer, const Stacking& stacking) {
  if (stacking.tensors.empty() || !layer.has(stacking.tensors[0])) return 0;
  const Shape& shape = layer.tensor(stacking.tensors[0]).view.shape;
  return shape.size() == stacking.rank ? shape[0] : 0;
}

Layer one_expert_of(Layer stack, const Stacking& stacking, std::int64_t number) {
  for (auto& [name, tensor] : stack.tensors) {
    const bool serves_all = element_count(tensor.array.view.shape) == 1;
    if (std::ranges::count(stacking.tensors, name) > 0 && !serves_all) tensor = slice_of(tensor, number);
  }
  stack.is_one_expert = true;
  return stack;
}

// A tensor that the reader has not asked for is a side tensor too, such as the second of two scales.
Entry entry_of(const std::string& name, const std::string& file, const Reader& reader, Layer layer) {
  Entry entry{.file = file, .kind = std::string(reader.kind), .stored = {}};
  for (const auto& [suffix, tensor] : layer.tensors) {
    const bool are_codes = std::ranges::count(names_of_codes, suffix) > 0;
    for (const StoredBytes& part : tensor.stored) entry.stored.push_back({part.image, part.bytes, are_codes});
  }
  entry.open = [name, read = reader.read, gathered = std::move(layer)] {
    const Layer copy = gathered;  // NOLINT(performance-unnecessary-copy-initialization): reading marks what is used
    WeightSource source = read(copy);
    for (const auto& [suffix, tensor] : copy.tensors) {
      if (!copy.used.contains(suffix))
        copy.audit.refuse(suffix, text("it has the tensor {}", suffix), tensor_name(name, "." + suffix));
    }
    return source;
  };
  return entry;
}

void gather(Entries& entries, const std::string& name, const Reader& reader, Layer layer) {
  std::string file;
  std::vector<std::string> taken;
  layer.name = name;
  for (const Names& suffixes : {reader.marks, reader.others}) {
    for (const std::string_view suffix : suffixes) {
      const auto found = entries.find(tensor_name(name, suffix));
      if (found == entries.end() || found->second.open) continue;
      if (taken.empty()) file = found->second.file;
      taken.push_back(found->first);
      layer.tensors.emplace(suffix.substr(1), found->second);
    }
    if (taken.empty()) return;  // another of its marks came first
  }
  if (reader.suits != nullptr && !reader.suits(layer)) return;
  if (layer.config && !reader.methods.empty() && std::ranges::count(reader.methods, layer.method) == 0) {
    throw value_error("'{}' in '{}' belongs to a layer of {}, but the config's quant_method is {}", taken[0], file,
                      reader.methods[0], layer.method);
  }
  for (const std::string& tensor : taken) entries.erase(tensor);
  Entry entry = entry_of(name, file, reader, layer);
  entry.experts = experts_in(layer, reader.stacking);
  if (entry.experts > 0)
    entry.expert = [name, file, &reader, layer](std::int64_t number) {
      return entry_of(name, file, reader, one_expert_of(layer, reader.stacking, number));
    };
  add_entry(entries, name, std::move(entry));
}

}  // namespace

void gather_layers(Entries& entries, const Quantization& quantization, const Settings& metadata, const Audit& audit) {
  const bool is_own = quantization.method == own_method;
  const Layer empty{{}, is_own ? Settings() : quantization.config, quantization.method, audit, metadata};
  for (const Reader& reader : std::span(readers()).first(is_own ? 1 : readers().size())) {
    for (const std::string& name : marked_layers(entries, reader)) gather(entries, name, reader, empty);
  }
  for (const auto& [name, entry] : entries) {
    const DType dtype = entry.array.view.dtype;
    const bool is_codes =
        dtype == DType::e4m3 ||
        (is_integer(dtype) && (name.ends_with(".weight") || name.ends_with("scales") || name.ends_with("_qdata")));
    if (!entry.open && (entry.kind == e5m2_kind || (empty.config && is_codes)))
      throw value_error(
          "'{}' in '{}' is {}, but the rest of its layer is missing, or has a layout that is not supported", name,
          entry.file, entry.kind);
  }
}

bool is_foreign_layer(const Entry& entry) { return entry.open && entry.kind != own_method; }

void check_side_tensors(Entries& entries, const Audit& audit, std::optional<std::string_view> spared) {
  for (const auto& [layer, entry] : entries) {
    if (!is_foreign_layer(entry)) continue;
    const std::string prefix = tensor_name(layer, ".");
    for (auto side = entries.lower_bound(prefix); side != entries.end() && side->first.starts_with(prefix);) {
      const auto& [name, tensor] = *side;
      const bool stays = name == layer || (spared && name.ends_with(*spared)) ||
                         audit.keeps_side_tensor(name, name.substr(prefix.size()), tensor);
      side = stays ? std::next(side) : entries.erase(side);
    }
  }
}

}  // namespace bitlathe::checkpoints
