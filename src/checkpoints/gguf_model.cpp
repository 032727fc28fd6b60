#include "checkpoints/gguf_model.hpp"

#include <algorithm>
#include <array>
#include <charconv>
#include <cmath>
#include <nlohmann/json.hpp>
#include <utility>

#include "base/support/error.hpp"
#include "base/types/array_view.hpp"
#include "checkpoints/gguf_config.hpp"
#include "checkpoints/rearranged.hpp"

namespace bitlathe::checkpoints {
namespace {

struct Renaming {
  std::string_view in_gguf;  // a whole name, or a module's
  std::string_view name;
  std::string_view architecture = {};  // or its start
};

// The first that fits counts.
constexpr std::array renamings = std::to_array<Renaming>({
    {"token_embd", "model.embed_tokens"},
    {"output_norm", "model.norm"},
    {"output", "lm_head"},

    {"attn_qkv", "linear_attn.in_proj_qkv", "qwen35"},
    {"attn_gate", "linear_attn.in_proj_z", "qwen35"},
    {"ssm_beta", "linear_attn.in_proj_b"},
    {"ssm_alpha", "linear_attn.in_proj_a"},
    {"ssm_conv1d", "linear_attn.conv1d"},
    {"ssm_a", "linear_attn.A_log"},
    {"ssm_dt.bias", "linear_attn.dt_bias"},
    {"ssm_norm", "linear_attn.norm"},
    {"ssm_out", "linear_attn.out_proj"},

    {"attn_norm", "input_layernorm"},
    {"attn_qkv", "self_attn.qkv_proj"},
    {"attn_q", "self_attn.q_proj"},
    {"attn_k", "self_attn.k_proj"},
    {"attn_v", "self_attn.v_proj"},
    {"attn_q_norm", "self_attn.q_norm"},
    {"attn_k_norm", "self_attn.k_norm"},
    {"attn_sinks.weight", "self_attn.sinks"},
    {"attn_output", "self_attn.o_proj"},
    {"post_attention_norm", "post_attention_layernorm"},

    {"ffn_norm", "pre_feedforward_layernorm", "gemma"},
    {"ffn_norm", "post_attention_layernorm"},
    {"ffn_gate", "mlp.gate_proj"},
    {"ffn_up", "mlp.gate_up_proj", "phi3"},
    {"ffn_up", "mlp.up_proj"},
    {"ffn_down", "mlp.down_proj"},
    {"post_ffw_norm", "post_feedforward_layernorm"},

    {"ffn_gate_inp.scale", "router.scale", "gemma4"},
    {"ffn_gate_inp", "router.proj", "gemma4"},
    {"ffn_down_exps.scale", "router.per_expert_scale", "gemma4"},
    {"ffn_gate_exps", "experts.gate_proj", "gemma4"},
    {"ffn_up_exps", "experts.up_proj", "gemma4"},
    {"ffn_gate_up_exps", "experts.gate_up_proj", "gemma4"},
    {"ffn_down_exps", "experts.down_proj", "gemma4"},
    {"pre_ffw_norm_2", "pre_feedforward_layernorm_2"},
    {"post_ffw_norm_1", "post_feedforward_layernorm_1"},
    {"post_ffw_norm_2", "post_feedforward_layernorm_2"},
    {"per_layer_token_embd", "model.embed_tokens_per_layer"},
    {"per_layer_model_proj", "model.per_layer_model_projection"},
    {"per_layer_proj_norm", "model.per_layer_projection_norm"},
    {"inp_gate", "per_layer_input_gate"},
    {"proj", "per_layer_projection"},
    {"post_norm", "post_per_layer_input_norm"},
    {"layer_output_scale.weight", "layer_scalar"},

    {"ffn_gate_inp", "mlp.router", "gpt-oss"},
    {"ffn_gate_inp", "mlp.gate"},
    {"ffn_gate_exps", "mlp.experts.gate_proj"},
    {"ffn_up_exps", "mlp.experts.up_proj"},
    {"ffn_gate_up_exps", "mlp.experts.gate_up_proj"},
    {"ffn_down_exps", "mlp.experts.down_proj"},
    {"ffn_gate_inp_shexp", "mlp.shared_expert_gate"},
    {"ffn_gate_shexp", "mlp.shared_expert.gate_proj"},
    {"ffn_up_shexp", "mlp.shared_expert.up_proj"},
    {"ffn_down_shexp", "mlp.shared_expert.down_proj"},
});

// "blk.3.attn_q.weight" has the layer 3, the module "attn_q" and the ending ".weight".
struct GgufName {
  explicit GgufName(std::string_view name) {
    if (std::int64_t number = 0; name.starts_with("blk.")) {
      const auto [end, error] = std::from_chars(name.data() + 4, name.data() + name.size(), number);
      const std::string_view rest = name.substr(end - name.data());
      if (error == std::errc() && rest.starts_with('.')) std::tie(layer, name) = std::pair(number, rest.substr(1));
    }
    module = name.substr(0, name.find('.'));
    ending = name.substr(module.size());
  }

  [[nodiscard]] std::string translated(std::string_view architecture) const {
    const std::string at = layer ? text("model.layers.{}.", *layer) : "";
    for (const Renaming& renaming : renamings) {
      if (!architecture.starts_with(renaming.architecture)) continue;
      if (renaming.in_gguf == module) return text("{}{}{}", at, renaming.name, ending);
      if (renaming.in_gguf == module + ending) return text("{}{}", at, renaming.name);
    }
    return at + module + ending;
  }

  std::optional<std::int64_t> layer;
  std::string module;
  std::string ending;
};

struct DeltaSizes {
  explicit DeltaSizes(const Settings& config)
      : key_heads(config["linear_num_key_heads"].integer()),
        value_heads(config["linear_num_value_heads"].integer()),
        value_width(config["linear_value_head_dim"].integer()),
        keys(2 * key_heads * config["linear_key_head_dim"].integer()),
        values(value_heads * value_width) {}

  std::int64_t key_heads;
  std::int64_t value_heads;
  std::int64_t value_width;
  std::int64_t keys;  // rows, with the queries'
  std::int64_t values;
};

class TensorTranslator {
 public:
  explicit TensorTranslator(const Checkpoint& checkpoint)
      : config_(checkpoint.config), architecture_(checkpoint.metadata["general.architecture"].word()) {}

  void add(const std::string& stored_name, Entry entry) {
    const GgufName name(stored_name);
    if (architecture_ == "llama" && (name.module == "attn_q" || name.module == "attn_k"))
      separate_pairs(stored_name, entry,
                     config_[name.module == "attn_q" ? "num_attention_heads" : "num_key_value_heads"]);
    if (architecture_ == "gemma3") take_one_off_norm(stored_name, entry);
    if (architecture_.starts_with("qwen35")) return add_of_qwen3_5(stored_name, name, std::move(entry));
    add_entry(entries, name.translated(architecture_), std::move(entry));
  }

  Entries entries;

 private:
  // llama.cpp rotates a head's neighbouring rows, where transformers pairs each with the one half a head on.
  void separate_pairs(const std::string& name, Entry& entry, const Settings& heads) const {
    const std::int64_t width = config_["head_dim"].integer();
    move_rows(
        name, entry, std::clamp<std::int64_t>(heads.integer(), 0, max_weight_extent) * width,
        [width](std::int64_t row) { return row / width * width + row % (width / 2) * 2 + row % width / (width / 2); });
  }

  // These norms multiply by 1 + weight, and llama.cpp has added the 1.
  static void take_one_off_norm(const std::string& name, Entry& entry) {
    if (name.ends_with("norm.weight")) map_floats(name, entry, [](float weight) { return weight - 1; });
  }

  static void add_axis(Entry& entry, std::size_t rank, std::size_t place) {
    ArrayView& view = entry.array.view;
    if (entry.open || view.shape.size() != rank) return;
    view.shape.insert(view.shape.begin() + static_cast<std::ptrdiff_t>(place), 1);
    view.strides = row_major_strides(view.shape);
  }

  void add_halves(GgufName name, std::array<Entry, 2> halves, const std::array<const char*, 2>& modules) {
    for (std::size_t i = 0; i < 2; ++i) {
      name.module = modules.at(i);
      add_entry(entries, name.translated(architecture_), std::move(halves.at(i)));
    }
  }

  // Newer files join the projections that have one input. Layers past the config's are for multi-token prediction.
  void add_of_qwen3_5(const std::string& stored_name, const GgufName& name, Entry entry) {
    if (name.layer >= config_["num_hidden_layers"].integer()) return;
    const DeltaSizes sizes(config_);
    if (name.module == "attn_qkv_gate") {
      return add_halves(name, split_rows(stored_name, entry, sizes.keys + 2 * sizes.values, sizes.keys + sizes.values),
                        {"attn_qkv", "attn_gate"});
    }
    if (name.module == "ssm_beta_alpha") {
      return add_halves(name, split_rows(stored_name, entry, 2 * sizes.value_heads, sizes.value_heads),
                        {"ssm_beta", "ssm_alpha"});
    }
    if (name.module != "ssm_norm") take_one_off_norm(stored_name, entry);
    if (name.module == "ssm_a") map_floats(stored_name, entry, [](float rate) { return std::log(-rate); });
    if (name.module == "ssm_conv1d") add_axis(entry, 2, 1);
    if (name.module == "ffn_gate_inp_shexp") add_axis(entry, 1, 0);
    add_entry(entries, name.translated(architecture_), std::move(entry));
  }

  Settings config_;
  std::string architecture_;
};

}  // namespace

Entries translated(const Checkpoint& checkpoint, Entries entries) {
  TensorTranslator translator(checkpoint);
  for (auto& [name, entry] : entries) translator.add(name, std::move(entry));
  return std::move(translator.entries);
}

void translate_gguf(Checkpoint& checkpoint, const Audit& audit) {
  checkpoint.config = gguf_config(checkpoint, audit);
  checkpoint.entries = translated(checkpoint, std::move(checkpoint.entries));
}

void untile_value_heads(Checkpoint& checkpoint) {
  nlohmann::json config = checkpoint.config.json();
  if (config.erase("linear_value_heads_are_tiled") == 0) return;
  checkpoint.config = checkpoint.config.with_value(std::move(config));
  const DeltaSizes sizes(checkpoint.config);
  const std::int64_t sharing = sizes.value_heads / sizes.key_heads;
  const auto order = [&](std::int64_t first, std::int64_t width) {
    return [=, key_heads = sizes.key_heads](std::int64_t place) {
      const std::int64_t head = (place - first) / width;
      return place < first ? place : place + (head % sharing * key_heads + head / sharing - head) * width;
    };
  };
  for (auto& [name, entry] : checkpoint.entries) {
    const auto is = [&, &full = name](std::string_view module) {
      return sharing > 1 && full.find(text(".linear_attn.{}", module)) != std::string::npos;
    };
    if (is("in_proj_qkv") || is("conv1d"))
      move_rows(name, entry, sizes.keys + sizes.values, order(sizes.keys, sizes.value_width));
    if (is("in_proj_z")) move_rows(name, entry, sizes.values, order(0, sizes.value_width));
    if (is("in_proj_a") || is("in_proj_b") || is("A_log") || is("dt_bias"))
      move_rows(name, entry, sizes.value_heads, order(0, 1));
    if (is("out_proj.weight") || (entry.open && is("out_proj")))
      move_columns(name, entry, sizes.values, order(0, sizes.value_width));
  }
}

}  // namespace bitlathe::checkpoints
