// Qwen3.5. Most layers have the gated delta rule, and the rest attention whose output is gated.
#include "base/support/error.hpp"
#include "llm/config.hpp"

namespace bitlathe::llm {
namespace {

using checkpoints::Settings;

constexpr std::string_view keys_with_experts =
    "norm_topk_prob=true decoder_sparse_step=1 "
    "num_experts num_experts_per_tok moe_intermediate_size shared_expert_intermediate_size layer_types "
    "full_attention_interval partial_rotary_factor linear_num_key_heads linear_num_value_heads linear_key_head_dim "
    "linear_value_head_dim linear_value_heads_are_tiled linear_conv_kernel_dim=4 attn_output_gate=true mtp_* "
    "mamba_ssm_dtype output_gate_type=swish|silu";
constexpr std::string_view dense_keys = keys_with_experts.substr(keys_with_experts.find("layer_types"));

std::int64_t delta_width_in(const Settings& setting) {
  if (count_in(setting, widest_delta_head) % 16 != 0) throw setting.refusal("it must be a multiple of 16");
  return setting.integer();
}

void configure_qwen3_5(Config& config, const Settings& settings, const checkpoints::Audit& audit) {
  config.may_rotate_part = config.gates_attention = true;
  config.norm_offset = 1;
  config.names.qk_norms = {"self_attn.q_norm", "self_attn.k_norm"};
  use_one_rope(config, settings, audit);
  if (config.activation != "silu") throw settings["hidden_act"].refusal("the convolution has silu");

  const auto is_recurrent = [&](std::int64_t i) {
    return (i + 1) % count_in(settings["full_attention_interval"]) != 0;
  };
  for (std::size_t i = 0; const bool found : layers_of_type(config, settings, "linear_attention", is_recurrent))
    config.layers[i++].is_recurrent = found;
  const Settings value_heads = settings["linear_num_value_heads"];
  config.delta_heads = {count_in(settings["linear_num_key_heads"]), count_in(value_heads, 1024),
                        delta_width_in(settings["linear_key_head_dim"]),
                        delta_width_in(settings["linear_value_head_dim"]),
                        settings["linear_value_heads_are_tiled"].flag(false)};
  if (value_heads.integer() % config.delta_heads.key_heads != 0)
    throw value_heads.refusal(text("it must be a multiple of the {} heads of keys", config.delta_heads.key_heads));
}

void configure_qwen3_5_moe(Config& config, const Settings& settings, const checkpoints::Audit& audit) {
  configure_qwen3_5(config, settings, audit);
  use_experts(config, settings["num_experts"], settings["num_experts_per_tok"], settings["moe_intermediate_size"]);
  config.experts.beside = ExpertsConfig::Beside::gated;
  for (LayerConfig& layer : config.layers) layer.intermediate = count_in(settings["shared_expert_intermediate_size"]);
  config.names.gate_up = {"mlp.shared_expert.gate_proj", "mlp.shared_expert.up_proj"};
  config.names.down = "mlp.shared_expert.down_proj";
}

}  // namespace

const Architecture qwen3_5{
    "qwen3_5_text",
    R"({"hidden_act": "silu", "max_position_embeddings": 32768, "rms_norm_eps": 1e-6, "num_key_value_heads": 4,
        "head_dim": 256, "partial_rotary_factor": 0.25, "full_attention_interval": 4, "linear_num_key_heads": 16,
        "linear_num_value_heads": 32, "linear_key_head_dim": 128, "linear_value_head_dim": 128})",
    dense_keys, configure_qwen3_5, "qwen3_5"};

const Architecture qwen3_5_moe{
    "qwen3_5_moe_text",
    R"({"hidden_act": "silu", "max_position_embeddings": 32768, "rms_norm_eps": 1e-6, "num_key_value_heads": 2,
        "head_dim": 256, "partial_rotary_factor": 0.25, "full_attention_interval": 4, "linear_num_key_heads": 16,
        "linear_num_value_heads": 32, "linear_key_head_dim": 128, "linear_value_head_dim": 128, "num_experts": 256,
        "num_experts_per_tok": 8, "intermediate_size": 512, "moe_intermediate_size": 512,
        "shared_expert_intermediate_size": 512})",
    keys_with_experts, configure_qwen3_5_moe, "qwen3_5_moe"};

}  // namespace bitlathe::llm
