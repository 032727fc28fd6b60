// llama.cpp's names and settings as transformers has them, for the models of Llama's build.
#include <algorithm>
#include <array>
#include <nlohmann/json.hpp>
#include <utility>

#include <cmath>
#include "base/support/error.hpp"
#include "base/types/array_view.hpp"
#include "base/types/dtype.hpp"
#include "checkpoints/gguf.hpp"
#include "checkpoints/model.hpp"

namespace bitlathe::checkpoints {
namespace {

using Json = nlohmann::json;
using Pair = std::pair<std::string_view, std::string_view>;

constexpr std::array<Pair, 17> module_names{{{"blk", "model.layers"},
                                             {"token_embd", "model.embed_tokens"},
                                             {"output_norm", "model.norm"},
                                             {"output", "lm_head"},
                                             {"attn_norm", "input_layernorm"},
                                             {"attn_qkv", "self_attn.qkv_proj"},
                                             {"post_ffw_norm", "post_feedforward_layernorm"},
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

// Where an architecture has other names than Llama.
constexpr std::array<std::pair<std::string_view, Pair>, 3> special_names{
    {{"phi3", {"ffn_up", "mlp.gate_up_proj"}},
     {"gemma3", {"ffn_norm", "pre_feedforward_layernorm"}},
     {"gemma3", {"post_attention_norm", "post_attention_layernorm"}}}};

std::string translated(std::string_view name, std::string_view architecture) {
  const std::size_t dot = name.find('.');
  const auto* found = std::ranges::find(module_names, name.substr(0, dot), &Pair::first);
  std::string first(found != module_names.end() ? found->second : name.substr(0, dot));
  for (const auto& [owner, names] : special_names) {
    if (owner == architecture && names.first == name.substr(0, dot)) first = names.second;
  }
  if (dot == std::string_view::npos || name.size() > 100) return first;
  return first + "." + translated(name.substr(dot + 1), architecture);
}

std::vector<float> floats_of(const std::string& name, const Entry& entry) {
  if (entry.open || entry.array.view.shape.size() != 1 || !is_float(entry.array.view.dtype))
    throw value_error("'{}' in '{}' must be a vector of floats", name, entry.file);
  std::vector<float> values(entry.array.view.shape[0]);
  read_row(checked(name, open_array(entry).view), 0, values);
  return values;
}

// LongRoPE's factors are tensors here, and are taken out of the checkpoint.
Json rope_scaling_of(Checkpoint& checkpoint, const std::string& architecture) {
  const auto setting = [&](std::string_view key) { return checkpoint.metadata[text("{}.rope.{}", architecture, key)]; };
  const Settings original = setting("scaling.original_context_length");
  Json scaling;
  for (const char* kind : {"long", "short"}) {
    if (const auto factors = checkpoint.entries.extract(text("rope_factors_{}.weight", kind)))
      scaling[text("{}_factor", kind)] = floats_of(factors.key(), factors.mapped());
  }
  if (!scaling.is_null()) {
    scaling.update({{"rope_type", "longrope"}, {"original_max_position_embeddings", original.integer()}});
    if (setting("scaling.attn_factor")) scaling["attention_factor"] = setting("scaling.attn_factor").number();
    return scaling;
  }
  if (const Settings amplitude = setting("scaling.attn_factor"); amplitude && amplitude.number() != 1)
    throw amplitude.refusal("only LongRoPE may have one");
  const std::string kind = setting("scaling.type").one_of({"none", "linear", "yarn"}, "linear");
  const Settings factor = setting("scaling.factor").otherwise(setting("scale_linear"));
  if (kind == "none" || !factor || factor.number() == 0 || factor.number() == 1) return nullptr;
  scaling = {{"rope_type", kind}, {"factor", factor.number()}};
  if (kind == "linear") return scaling;
  if (original) scaling["original_max_position_embeddings"] = original.integer();
  for (const char* key : {"beta_fast", "beta_slow"}) {
    if (const Settings beta = setting(text("scaling.yarn_{}", key))) scaling[key] = beta.number();
  }
  return scaling;
}

// llama.cpp knows the rest of Gemma 3's settings by heart. Only the 27B model, with its 62 layers, scales otherwise.
void add_gemma3_settings(Json& config, const Settings& metadata) {
  const std::int64_t hidden = config["hidden_size"];
  const std::int64_t heads = config["num_attention_heads"];
  const Settings local_theta = metadata["gemma3.rope.freq_base_swa"];
  config.update(
      {{"model_type", "gemma3_text"},
       {"query_pre_attn_scalar", config["num_hidden_layers"] == 62 ? Json(hidden / heads) : config["head_dim"]},
       {"rope_local_base_freq", local_theta ? local_theta.number() : 10000},
       {"sliding_window", metadata["gemma3.attention.sliding_window"].integer()}});
}

void add_phi3_settings(Json& config, const Settings& metadata) {
  const std::int64_t window = metadata["phi3.attention.sliding_window"].integer(0);
  const double width = config["head_dim"];
  const auto rotating = static_cast<double>(metadata["phi3.rope.dimension_count"].integer(config["head_dim"]));
  config.update({{"sliding_window", window > 0 ? Json(window) : Json()},
                 {"partial_rotary_factor", rotating < width ? std::nextafter(rotating / width, 1.0) : rotating / width},
                 {"original_max_position_embeddings",
                  metadata["phi3.rope.scaling.original_context_length"].integer(config["max_position_embeddings"])},
                 {"pad_token_id", nullptr}});
}

Json config_of(Checkpoint& checkpoint, const std::string& architecture) {
  const auto setting = [&](std::string_view key) { return checkpoint.metadata[text("{}.{}", architecture, key)]; };
  const auto has = [&](std::string_view name) { return checkpoint.entries.contains(name); };
  if (setting("expert_count").integer(0) > 0) throw setting("expert_count").refusal("only dense models are supported");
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
      (setting("rope.dimension_count").integer(width) != width && architecture != "phi3"))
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
  if (Json scaling = rope_scaling_of(checkpoint, architecture); !scaling.is_null())
    config["rope_scaling"] = std::move(scaling);
  if (architecture == "gemma3") add_gemma3_settings(config, checkpoint.metadata);
  if (architecture == "phi3") add_phi3_settings(config, checkpoint.metadata);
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
      "{0}.rope.scaling.finetuned {0}.rope.scaling.attn_factor {0}.rope.scaling.yarn_beta_* gemma3.rope.freq_base_swa",
      architecture, config["head_dim"].dump(), descriptive_gguf_keys);
  const Settings window = metadata[architecture + ".attention.sliding_window"];
  const bool hides_nothing = window.integer(0) == 0 || window.integer() >= config["max_position_embeddings"];
  return hides_nothing || config.contains("sliding_window") ? known + " " + window.key() : known;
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

// Gemma's norms multiply by 1 + weight, and llama.cpp has added the 1.
void take_one_off(const std::string& name, Entry& entry) {
  const std::vector<float> weights = floats_of(name, entry);
  entry.stored.clear();
  entry.array = host_array(DType::float32, {std::ssize(weights)});
  std::ranges::transform(weights, static_cast<float*>(entry.array.view.data), [](float weight) { return weight - 1; });
}

}  // namespace

void translate_gguf(Checkpoint& checkpoint, const Audit& audit) {
  const std::string architecture =
      checkpoint.metadata["general.architecture"].one_of({"llama", "qwen2", "qwen3", "phi3", "gemma3"});
  const Json config = config_of(checkpoint, architecture);
  audit.check_keys(checkpoint.metadata, known_keys(checkpoint.metadata, architecture, config));
  Entries entries;
  for (auto& [name, entry] : checkpoint.entries) {
    const std::string hf_name = translated(name, architecture);
    const bool rotates = hf_name.find(".q_proj") != std::string::npos || hf_name.find(".k_proj") != std::string::npos;
    if (rotates && architecture == "llama") separate_pairs(name, entry, config["head_dim"]);
    if (architecture == "gemma3" && name.ends_with("norm.weight")) take_one_off(name, entry);
    add_entry(entries, hf_name, std::move(entry));
  }
  checkpoint.entries = std::move(entries);
  checkpoint.config = {config, "the metadata"};
}

}  // namespace bitlathe::checkpoints
