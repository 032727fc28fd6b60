// llama.cpp's names and settings as transformers has them, for the models of Llama's build.
#include <algorithm>
#include <array>
#include <nlohmann/json.hpp>
#include <utility>

#include "base/support/error.hpp"
#include "base/types/array_view.hpp"
#include "checkpoints/gguf.hpp"
#include "checkpoints/model.hpp"

namespace bitlathe::checkpoints {
namespace {

using Json = nlohmann::json;
using Pair = std::pair<std::string_view, std::string_view>;

constexpr std::array<Pair, 15> module_names{{{"blk", "model.layers"},
                                             {"token_embd", "model.embed_tokens"},
                                             {"output_norm", "model.norm"},
                                             {"output", "lm_head"},
                                             {"attn_norm", "input_layernorm"},
                                             {"attn_q", "self_attn.q_proj"},
                                             {"attn_k", "self_attn.k_proj"},
                                             {"attn_v", "self_attn.v_proj"},
                                             {"attn_output", "self_attn.o_proj"},
                                             {"attn_q_norm", "self_attn.q_norm"},
                                             {"attn_k_norm", "self_attn.k_norm"},
                                             {"ffn_norm", "post_attention_layernorm"},
                                             {"ffn_gate", "mlp.gate_proj"},
                                             {"ffn_up", "mlp.up_proj"},
                                             {"ffn_down", "mlp.down_proj"}}};

constexpr std::array<Pair, 5> sizes{{{"embedding_length", "hidden_size"},
                                     {"feed_forward_length", "intermediate_size"},
                                     {"block_count", "num_hidden_layers"},
                                     {"context_length", "max_position_embeddings"},
                                     {"attention.head_count", "num_attention_heads"}}};

std::string translated(std::string_view name) {
  const std::size_t dot = name.find('.');
  const auto* found = std::ranges::find(module_names, name.substr(0, dot), &Pair::first);
  const std::string first(found != module_names.end() ? found->second : name.substr(0, dot));
  return dot == std::string_view::npos || name.size() > 100 ? first : first + "." + translated(name.substr(dot + 1));
}

Json config_of(const Checkpoint& checkpoint, const std::string& architecture) {
  const auto setting = [&](std::string_view key) { return checkpoint.metadata[text("{}.{}", architecture, key)]; };
  const auto has = [&](std::string_view name) { return checkpoint.entries.contains(name); };
  if (setting("expert_count").integer(0) > 0) throw setting("expert_count").refusal("only dense models are supported");
  setting("rope.scaling.type").one_of({"none"}, "none");
  const Settings factor = setting("rope.scaling.factor").otherwise(setting("rope.scale_linear"));
  if (!setting("rope.scaling.type") && factor && factor.number() != 0 && factor.number() != 1)
    throw factor.refusal("scaled positions are not supported");
  Json config{{"model_type", architecture},
              {"rms_norm_eps", setting("attention.layer_norm_rms_epsilon").number()},
              {"rope_theta", setting("rope.freq_base") ? setting("rope.freq_base").number() : 10000},
              {"tie_word_embeddings", !has("output") && !has("output.weight")},
              {"attention_bias", has("blk.0.attn_output.bias")},
              {"mlp_bias", has("blk.0.ffn_up.bias")}};
  for (const auto& [key, name] : sizes) config[std::string(name)] = setting(key).integer();
  const std::int64_t heads = setting("attention.head_count").integer();
  if (heads < 1) throw setting("attention.head_count").refusal("it must be positive");
  const std::int64_t width = setting("attention.key_length").integer(setting("embedding_length").integer() / heads);
  if (width < 2 || width > max_weight_extent || width % 2 != 0 ||
      setting("rope.dimension_count").integer(width) != width)
    throw setting("rope.dimension_count").refusal(text("a head has {} columns, and all must rotate", width));
  config["head_dim"] = width;
  if (!setting("attention.causal").flag(true)) config["is_causal"] = false;
  config["num_key_value_heads"] = setting("attention.head_count_kv").integer(heads);
  config["vocab_size"] =
      setting("vocab_size").otherwise(checkpoint.metadata["tokenizer.ggml.tokens"]["length"]).integer();
  for (const char* token : {"bos_token_id", "eos_token_id"})
    config[token] = checkpoint.metadata[text("tokenizer.ggml.{}", token)].json();
  if (const Settings end_of_turn = checkpoint.metadata["tokenizer.ggml.eot_token_id"];
      end_of_turn && !config["eos_token_id"].is_null())
    config["eos_token_id"] = {config["eos_token_id"], end_of_turn.json()};
  return config;
}

// What `config_of` reads, and what cannot change the logits.
std::string known_keys(const Settings& metadata, const std::string& architecture, const Json& config) {
  std::string known = text(
      "general.type=model {2} "
      "{0}.vocab_size {0}.context_length {0}.embedding_length {0}.feed_forward_length {0}.block_count {0}.pooling_type "
      "{0}.expert_count {0}.expert_used_count {0}.tensor_data_layout {0}.attention.head_count "
      "{0}.attention.head_count_kv {0}.attention.key_length {0}.attention.value_length={1} {0}.attention.causal "
      "{0}.attention.layer_norm_rms_epsilon {0}.rope.dimension_count {0}.rope.freq_base {0}.rope.scale_linear "
      "{0}.rope.scaling.type {0}.rope.scaling.factor {0}.rope.scaling.original_context_length "
      "{0}.rope.scaling.finetuned {0}.rope.scaling.attn_factor=1.0",
      architecture, config["head_dim"].dump(), descriptive_gguf_keys);
  const Settings window = metadata[architecture + ".attention.sliding_window"];
  const bool hides_nothing = window.integer(0) == 0 || window.integer() >= config["max_position_embeddings"];
  return hides_nothing ? known + " " + window.key() : known;
}

// llama.cpp rotates a head's neighbouring rows, where transformers pairs each with the one half a head on.
void separate_pairs(const std::string& name, Entry& entry, std::int64_t width) {
  const auto row_of = [width](std::int64_t row) {
    return row / width * width + row % (width / 2) * 2 + row % width / (width / 2);
  };
  const auto check = [width, name, file = entry.file](const Shape& shape) {
    if (shape.empty() || shape.size() > 2 || shape[0] % width != 0)
      throw value_error("'{}' in '{}' has shape {}, but a head has {} rows", name, file, bracketed(shape), width);
  };
  if (entry.open) {
    entry.open = [open = entry.open, row_of, check] {
      WeightSource source = open();
      check(source.shape);
      return with_rows_moved(std::move(source), row_of);
    };
    return;
  }
  const auto [given, holder] = open_array(entry);
  check(given.shape);
  Array moved = host_array(given.dtype, given.shape);
  for (std::int64_t row = 0; row < given.shape[0] && bytes_of(given) > 0; ++row) {
    const std::int64_t size = bytes_of(given) / given.shape[0];
    std::copy_n(static_cast<const std::byte*>(given.data) + row_of(row) * size, size,
                static_cast<std::byte*>(moved.view.data) + row * size);
  }
  entry.stored.clear();
  entry.array = std::move(moved);
}

}  // namespace

void translate_gguf(Checkpoint& checkpoint, const Audit& audit) {
  const std::string architecture = checkpoint.metadata["general.architecture"].one_of({"llama", "qwen2", "qwen3"});
  const Json config = config_of(checkpoint, architecture);
  audit.check_keys(checkpoint.metadata, known_keys(checkpoint.metadata, architecture, config));
  Entries entries;
  for (auto& [name, entry] : checkpoint.entries) {
    const std::string hf_name = translated(name);
    const bool rotates = hf_name.find(".q_proj") != std::string::npos || hf_name.find(".k_proj") != std::string::npos;
    if (rotates && architecture == "llama") separate_pairs(name, entry, config["head_dim"]);
    add_entry(entries, hf_name, std::move(entry));
  }
  checkpoint.entries = std::move(entries);
  checkpoint.config = {config, "the metadata"};
}

}  // namespace bitlathe::checkpoints
