#include "checkpoints/gguf_config.hpp"

#include <algorithm>
#include <cmath>
#include <nlohmann/json.hpp>

#include "base/support/error.hpp"
#include "checkpoints/gguf.hpp"
#include "checkpoints/rearranged.hpp"

namespace bitlathe::checkpoints {
namespace {

constexpr std::int64_t most_layers = 1024;

// A key counts as known once it has been asked for.
class ConfigTranslator {
 public:
  explicit ConfigTranslator(Checkpoint& checkpoint)
      : checkpoint_(&checkpoint),
        architecture_(checkpoint.metadata["general.architecture"].one_of(
            {"llama", "qwen2", "qwen3", "qwen3moe", "qwen35", "qwen35moe", "phi3", "gemma3", "gemma4", "gpt-oss"})) {}

  Settings translated(const Audit& audit) && {
    add_sizes();
    add_tokens();
    add_rope();
    if (architecture_ == "llama" && setting("expert_count").integer(0) > 0) add_mixtral();
    if (architecture_ == "qwen3moe") add_qwen3_moe();
    if (architecture_.starts_with("qwen35")) add_qwen3_5();
    if (architecture_ == "phi3") add_phi3();
    if (architecture_ == "gemma3") add_gemma3();
    if (architecture_ == "gemma4") add_gemma4();
    if (architecture_ == "gpt-oss") add_gpt_oss();
    if (!config_.contains("partial_rotary_factor")) require_whole_rotation("rope.dimension_count", width_);
    audit.check_keys(checkpoint_->metadata, known_keys());
    return {std::move(config_), "the metadata"};
  }

 private:
  Settings setting(std::string_view key) {
    asked_ += text(" {}.{}", architecture_, key);
    return checkpoint_->metadata[text("{}.{}", architecture_, key)];
  }

  std::int64_t count(std::string_view key, std::int64_t most = max_weight_extent) {
    const Settings found = setting(key);
    if (found.integer() < 1 || found.integer() > most) throw found.refusal(text("it must be from 1 to {}", most));
    return found.integer();
  }

  // From a list, or from one value for all.
  Settings of_layer(std::string_view key, std::int64_t layer) {
    Settings found = setting(key);
    if (!found.json().is_array()) return found;
    if (std::ssize(found.json()) < layers_) throw found.refusal(text("there are {} layers", layers_));
    return found.items()[layer];
  }

  // Only Gemma 4's layers may differ in it.
  Settings of_all_layers(std::string_view key) {
    Settings first = of_layer(key, 0);
    for (std::int64_t layer = 1; layer < layers_ && architecture_ != "gemma4"; ++layer) {
      if (of_layer(key, layer).json() != first.json()) throw setting(key).refusal("all layers must have the same");
    }
    return first;
  }

  [[nodiscard]] bool has(const std::string& module) const {
    return checkpoint_->entries.contains(module) || checkpoint_->entries.contains(module + ".weight");
  }

  [[nodiscard]] std::string known_keys() const {
    const Settings window = checkpoint_->metadata[architecture_ + ".attention.sliding_window"];
    const bool hides_nothing = window.integer(0) == 0 || window.integer() >= config_["max_position_embeddings"];
    return text(
        "general.type=model {2} {3} {4} {0}.pooling_type {0}.tensor_data_layout {0}.attention.value_length={1} "
        "{0}.expert_count=0 {0}.expert_used_count {0}.expert_shared_feed_forward_length=0 {0}.expert_group_count=0|1 "
        "{0}.expert_group_used_count=0|1 {0}.expert_gating_func=1 {0}.rope.scaling.finetuned {0}.rope.scaling.factor "
        "{0}.rope.scaling.type {0}.rope.scaling.yarn_beta_*",
        architecture_, width_, descriptive_gguf_keys, asked_, hides_nothing ? window.key() : "");
  }

  // The last layers may be for multi-token prediction, which is left out.
  void add_sizes() {
    const std::int64_t predicting =
        architecture_.starts_with("qwen35") ? setting("nextn_predict_layers").integer(0) : 0;
    const std::int64_t blocks = count("block_count", most_layers);
    if (predicting < 0 || predicting >= blocks)
      throw setting("nextn_predict_layers").refusal(text("there are {} layers", blocks));
    layers_ = blocks - predicting;
    const std::int64_t heads = count("attention.head_count");
    width_ = setting("attention.key_length").integer(count("embedding_length") / heads);
    if (width_ < 2 || width_ > max_weight_extent || width_ % 2 != 0)
      throw setting("attention.key_length").refusal(text("a head has {} columns, and they must be pairs", width_));
    config_ = {{"model_type", architecture_},
               {"hidden_size", count("embedding_length")},
               {"num_hidden_layers", layers_},
               {"max_position_embeddings", setting("context_length").integer()},
               {"num_attention_heads", heads},
               {"num_key_value_heads", of_all_layers("attention.head_count_kv").integer(heads)},
               {"head_dim", width_},
               {"rms_norm_eps", setting("attention.layer_norm_rms_epsilon").number()},
               {"tie_word_embeddings", !has("output")},
               {"attention_bias", has("blk.0.attn_output.bias")},
               {"mlp_bias", has("blk.0.ffn_up.bias")}};
    if (const Settings length = of_all_layers("feed_forward_length"); length || architecture_ != "qwen35moe")
      config_["intermediate_size"] = length.integer();
    if (!setting("attention.causal").flag(true)) config_["is_causal"] = false;
  }

  void add_tokens() {
    const auto of_tokenizer = [&](std::string_view key) {
      return checkpoint_->metadata[text("tokenizer.ggml.{}", key)];
    };
    config_["vocab_size"] = setting("vocab_size").otherwise(of_tokenizer("tokens")["length"]).integer();
    for (const char* token : {"bos_token_id", "eos_token_id"}) config_[token] = of_tokenizer(token).json();
    if (of_tokenizer("eot_token_id") && of_tokenizer("eos_token_id"))
      config_["eos_token_id"] = {config_["eos_token_id"], of_tokenizer("eot_token_id").json()};
    if (of_tokenizer("suppress_tokens")) config_["suppress_tokens"] = of_tokenizer("suppress_tokens").json();
  }

  void add_rope() {
    config_["rope_theta"] = setting("rope.freq_base") ? setting("rope.freq_base").number() : 10000;
    if (nlohmann::json scaling = rope_scaling(); !scaling.is_null()) config_["rope_scaling"] = std::move(scaling);
  }

  // LongRoPE's factors are tensors here.
  nlohmann::json rope_scaling() {
    const Settings original = setting("rope.scaling.original_context_length");
    const Settings amplitude = setting("rope.scaling.attn_factor");
    nlohmann::json scaling;
    for (const char* kind : {"long", "short"}) {
      if (const auto factors = checkpoint_->entries.extract(text("rope_factors_{}.weight", kind)))
        scaling[text("{}_factor", kind)] = floats_of(factors.key(), factors.mapped());
    }
    if (!scaling.is_null()) {
      scaling.update({{"rope_type", "longrope"}, {"original_max_position_embeddings", original.integer()}});
      if (amplitude) scaling["attention_factor"] = amplitude.number();
      return scaling;
    }
    if (amplitude && amplitude.number() != 1) throw amplitude.refusal("only LongRoPE may have one");
    const std::string kind = setting("rope.scaling.type").one_of({"none", "linear", "yarn"}, "linear");
    const Settings factor = setting("rope.scaling.factor").otherwise(setting("rope.scale_linear"));
    if (kind == "none" || !factor || factor.number() == 0 || factor.number() == 1) return nullptr;
    scaling = {{"rope_type", kind}, {"factor", factor.number()}};
    if (kind == "linear") return scaling;
    if (original) scaling["original_max_position_embeddings"] = original.integer();
    if (!setting("rope.scaling.yarn_truncate").flag(architecture_ != "gpt-oss")) scaling["truncate"] = false;
    for (const char* key : {"beta_fast", "beta_slow"}) {
      if (const Settings beta = setting(text("rope.scaling.yarn_{}", key))) scaling[key] = beta.number();
    }
    return scaling;
  }

  void require_whole_rotation(std::string_view key, std::int64_t width) {
    if (setting(key).integer(width) != width)
      throw setting(key).refusal(text("a head has {} columns, and all must rotate", width));
  }

  // So that its product with the whole rounds down to the part.
  static double share_of(std::int64_t part, std::int64_t whole) {
    const double share = static_cast<double>(part) / static_cast<double>(whole);
    return part < whole ? std::nextafter(share, 1.0) : share;
  }

  void add_partial_rotation() {
    config_["partial_rotary_factor"] = share_of(setting("rope.dimension_count").integer(width_), width_);
  }

  void add_experts(const char* count_key, const char* top_k_key, const char* length_key) {
    config_[count_key] = count("expert_count");
    config_[top_k_key] = count("expert_used_count");
    if (const Settings length = of_all_layers("expert_feed_forward_length"); length || !config_.contains(length_key))
      config_[length_key] = length.integer();
  }

  void add_mixtral() {
    config_["model_type"] = "mixtral";
    add_experts("num_local_experts", "num_experts_per_tok", "intermediate_size");
  }

  void add_qwen3_moe() {
    config_.update({{"model_type", "qwen3_moe"}, {"norm_topk_prob", true}});
    add_experts("num_experts", "num_experts_per_tok", "moe_intermediate_size");
  }

  void add_gpt_oss() {
    config_.update({{"model_type", "gpt_oss"}, {"sliding_window", count("attention.sliding_window")}});
    config_.emplace("rope_scaling", nlohmann::json{{"rope_type", "default"}});
    add_experts("num_local_experts", "num_experts_per_tok", "intermediate_size");
  }

  // For text, the sections of the rotation all have one position.
  void add_qwen3_5() {
    setting("rope.dimension_sections");
    add_partial_rotation();
    const std::int64_t interval = setting("full_attention_interval") ? count("full_attention_interval") : 4;
    for (std::int64_t layer = 0; layer < layers_; ++layer) {
      const bool is_recurrent = of_layer("attention.recurrent_layers", layer).flag((layer + 1) % interval != 0);
      config_["layer_types"].push_back(is_recurrent ? "linear_attention" : "full_attention");
    }
    const std::int64_t value_heads = count("ssm.time_step_rank");
    if (value_heads % count("ssm.group_count") != 0 || count("ssm.inner_size") % value_heads != 0)
      throw setting("ssm.time_step_rank").refusal("it must be a multiple of group_count, and divide inner_size");
    config_.update({{"model_type", "qwen3_5_text"},
                    {"linear_conv_kernel_dim", count("ssm.conv_kernel")},
                    {"linear_num_key_heads", count("ssm.group_count")},
                    {"linear_key_head_dim", count("ssm.state_size")},
                    {"linear_num_value_heads", value_heads},
                    {"linear_value_head_dim", count("ssm.inner_size") / value_heads},
                    {"linear_value_heads_are_tiled", true}});
    if (architecture_ == "qwen35") return;
    config_.update({{"model_type", "qwen3_5_moe_text"},
                    {"shared_expert_intermediate_size", count("expert_shared_feed_forward_length")}});
    add_experts("num_experts", "num_experts_per_tok", "moe_intermediate_size");
  }

  void add_phi3() {
    add_partial_rotation();
    const std::int64_t window = setting("attention.sliding_window").integer(0);
    config_.update({{"sliding_window", window > 0 ? nlohmann::json(window) : nlohmann::json()},
                    {"original_max_position_embeddings",
                     setting("rope.scaling.original_context_length").integer(config_["max_position_embeddings"])},
                    {"pad_token_id", nullptr}});
  }

  double local_theta() { return setting("rope.freq_base_swa") ? setting("rope.freq_base_swa").number() : 10000; }

  // llama.cpp knows the rest of Gemma 3's settings by heart. Only the 27B model, with its 62 layers, scales otherwise.
  void add_gemma3() {
    config_.update(
        {{"model_type", "gemma3_text"},
         {"query_pre_attn_scalar", layers_ == 62 ? count("embedding_length") / count("attention.head_count") : width_},
         {"rope_local_base_freq", local_theta()},
         {"sliding_window", setting("attention.sliding_window").integer()}});
  }

  // A tensor of divisors is 1 for the pairs that turn, and huge for the rest.
  double share_that_turns() {
    const auto found = checkpoint_->entries.extract("rope_freqs.weight");
    if (!found) return 1;
    const std::vector<float> divisors = floats_of(found.key(), found.mapped());
    const auto still = std::ranges::find_if(divisors, [](float divisor) { return divisor != 1; });
    if (std::ssize(divisors) != width_ / 2 || !std::all_of(still, divisors.end(), [](float x) { return x > 1e20; })) {
      throw value_error("'{}' in '{}' must have {} numbers, of which the first are 1 and the rest above 1e20",
                        found.key(), found.mapped().file, width_ / 2);
    }
    return share_of(still - divisors.begin(), width_ / 2);
  }

  void add_gemma4_layers() {
    const std::int64_t with_cache = layers_ - std::clamp<std::int64_t>(config_["num_kv_shared_layers"], 0, layers_);
    const std::int64_t usual = config_["intermediate_size"];
    const bool is_wide = with_cache < layers_ && of_layer("feed_forward_length", layers_ - 1).integer() / 2 == usual;
    config_["use_double_wide_mlp"] = is_wide;
    for (std::int64_t layer = 0; layer < layers_; ++layer) {
      const bool slides = of_layer("attention.sliding_window_pattern", layer).flag((layer + 1) % 6 != 0);
      const std::int64_t key_heads = of_layer("attention.head_count_kv", layer).integer(config_["num_attention_heads"]);
      config_["layer_types"].push_back(slides ? "sliding_attention" : "full_attention");
      if (slides) {
        config_["num_key_value_heads"] = key_heads;
      } else {
        config_["per_layer_config"][std::to_string(layer)] = {{"head_dim", width_}, {"num_key_value_heads", key_heads}};
        if (layer < with_cache) config_["attention_k_eq_v"] = !has(text("blk.{}.attn_v", layer));
      }
    }
  }

  // The plain keys are for the layers of full attention.
  void add_gemma4() {
    if (config_.contains("rope_scaling")) throw setting("rope.scaling.factor").refusal("Gemma 4 has no such scaling");
    const std::int64_t local_width = count("attention.key_length_swa");
    asked_ += text(" gemma4.attention.value_length_swa={}", local_width);
    require_whole_rotation("rope.dimension_count_swa", local_width);
    const nlohmann::json full{{"rope_type", "proportional"},
                              {"partial_rotary_factor", share_that_turns()},
                              {"rope_theta", config_["rope_theta"]}};
    const nlohmann::json sliding{{"rope_type", "default"}, {"rope_theta", local_theta()}};
    config_.erase("rope_theta");
    config_.update({{"model_type", "gemma4_text"},
                    {"head_dim", local_width},
                    {"rope_parameters", {{"full_attention", full}, {"sliding_attention", sliding}}},
                    {"sliding_window", count("attention.sliding_window")},
                    {"num_kv_shared_layers", setting("attention.shared_kv_layers").integer(0)},
                    {"hidden_size_per_layer_input", setting("embedding_length_per_layer_input").integer(0)},
                    {"vocab_size_per_layer_input", config_["vocab_size"]},
                    {"enable_moe_block", setting("expert_count").integer(0) > 0}});
    if (const Settings cap = setting("final_logit_softcapping"); cap && cap.number() != 0)
      config_["final_logit_softcapping"] = cap.number();
    if (config_["enable_moe_block"]) add_experts("num_experts", "top_k_experts", "moe_intermediate_size");
    setting("expert_feed_forward_length");
    add_gemma4_layers();
  }

  Checkpoint* checkpoint_;
  std::string architecture_;
  std::string asked_;
  std::int64_t layers_ = 0;
  std::int64_t width_ = 0;  // of a head
  nlohmann::json config_;
};

}  // namespace

Settings gguf_config(Checkpoint& checkpoint, const Audit& audit) {
  return ConfigTranslator(checkpoint).translated(audit);
}

}  // namespace bitlathe::checkpoints
