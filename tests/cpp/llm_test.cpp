#include <gtest/gtest.h>

#include <algorithm>
#include <numeric>
#include <random>

#include "base/support/files.hpp"
#include "base/support/text.hpp"
#include "base/types/array_view.hpp"
#include "bitlathe/bitlathe.h"
#include "bitlathe/bitlathe.hpp"

namespace bitlathe {
namespace {

constexpr std::int64_t toy_vocabulary = 1100;

using Shapes = std::map<std::string, Shape>;

// The sizes are no multiples of a vector's, so the sanitizers see each kernel's edges.
void write_toy(const std::filesystem::path& folder, std::string_view settings, const std::vector<Shapes>& layers) {
  write_file_atomically(folder / "config.json", text(R"({{"vocab_size": 1100, "hidden_size": 40, "head_dim": 48,
      "num_hidden_layers": {}, "num_attention_heads": 3, "num_key_value_heads": 1, "tie_word_embeddings": true,
      "max_position_embeddings": 300, {}}})",
                                                     layers.size(), settings));
  std::mt19937 random(0);  // NOLINT(bugprone-random-generator-seed, cert-msc32-c, cert-msc51-cpp): to repeat
  Tensors tensors;
  const auto add = [&](const std::string& name, const Shape& shape) {
    const Array array = host_array(DType::float32, shape);
    std::normal_distribution<float> normal(shape.size() == 1 ? 1 : 0, 0.2F);
    std::generate_n(static_cast<float*>(array.view.data), element_count(shape), [&] { return normal(random); });
    tensors.emplace(text("model.{}{}", name, name.ends_with("_log") || name.ends_with("_bias") ? "" : ".weight"),
                    array);
  };
  add("embed_tokens", {toy_vocabulary, 40});
  add("norm", {40});
  for (int number = 0; Shapes layer : layers) {
    layer.insert({{"input_layernorm", {40}}, {"post_attention_layernorm", {40}}});
    for (const auto& [name, shape] : layer) add(text("layers.{}.{}", number, name), shape);
    ++number;
  }
  save(folder / "model.safetensors", tensors);
}

Shapes with_attention(Shapes layer, std::int64_t queries) {
  layer.insert({{"self_attn.q_proj", {queries, 40}},
                {"self_attn.k_proj", {48, 40}},
                {"self_attn.v_proj", {48, 40}},
                {"self_attn.q_norm", {48}},
                {"self_attn.k_norm", {48}},
                {"self_attn.o_proj", {40, 144}}});
  return layer;
}

Shapes mlp_named(const std::string& at) {
  return {{at + ".gate_proj", {24, 40}}, {at + ".up_proj", {24, 40}}, {at + ".down_proj", {40, 24}}};
}

void write_qwen3(const std::filesystem::path& folder) {
  write_toy(folder, R"("model_type": "qwen3", "intermediate_size": 24)", {with_attention(mlp_named("mlp"), 144)});
}

void write_qwen3_5_moe(const std::filesystem::path& folder) {
  Shapes mixture = mlp_named("mlp.shared_expert");
  mixture.insert({{"mlp.gate", {5, 40}},
                  {"mlp.shared_expert_gate", {1, 40}},
                  {"mlp.experts.gate_up_proj", {5, 36, 40}},
                  {"mlp.experts.down_proj", {5, 40, 18}}});
  Shapes recurrent = mixture;
  for (const auto& [name, shape] : Shapes{{"in_proj_qkv", {176, 40}},
                                          {"in_proj_z", {144, 40}},
                                          {"in_proj_b", {3, 40}},
                                          {"in_proj_a", {3, 40}},
                                          {"conv1d", {176, 1, 4}},
                                          {"A_log", {3}},
                                          {"dt_bias", {3}},
                                          {"norm", {48}},
                                          {"out_proj", {40, 144}}})
    recurrent.emplace("linear_attn." + name, shape);
  write_toy(folder, R"("model_type": "qwen3_5_moe_text", "full_attention_interval": 2, "num_experts": 5,
      "num_experts_per_tok": 2, "moe_intermediate_size": 18, "shared_expert_intermediate_size": 24,
      "linear_num_key_heads": 1, "linear_num_value_heads": 3, "linear_key_head_dim": 16, "linear_value_head_dim": 48)",
            {recurrent, with_attention(mixture, 288)});
}

Token likeliest_in(const float* logits) {
  return static_cast<Token>(std::max_element(logits, logits + toy_vocabulary) - logits);
}

TEST(Llm, DecodingAgreesWithPrefill) {
  const TemporaryFolder dense;
  const TemporaryFolder hybrid;
  write_qwen3(dense.path());
  write_qwen3_5_moe(hybrid.path());
  for (const LLM& llm :
       {LLM(dense.path(), {.device = "cpu"}), LLM(dense.path(), {.device = "cpu", .activations = "float32"}),
        LLM(hybrid.path(), {.device = "cpu", .batch_invariant = true, .kv_cache = "int8"})}) {
    std::vector<Token> tokens(126);
    std::iota(tokens.begin(), tokens.end(), 0);
    const Completion completion = llm.generate(tokens, {.max_tokens = 5});
    ASSERT_EQ(completion.tokens.size(), 5);
    EXPECT_EQ(completion.finish_reason, FinishReason::length);
    tokens.insert(tokens.end(), completion.tokens.begin(), completion.tokens.end());
    const Array logits = llm.logits(tokens);
    for (std::int64_t i = 126; i < 131; ++i)
      EXPECT_EQ(tokens[i], likeliest_in(static_cast<const float*>(logits.view.data) + (i - 1) * toy_vocabulary));
  }
}

TEST(Llm, AStreamGivesWhatABatchDoes) {
  const TemporaryFolder folder;
  write_qwen3(folder.path());
  const LLM llm(folder.path(), {.device = "cpu", .weights = "int4"});
  const GenerateOptions options{
      .max_tokens = 4, .top_k = 30, .top_p = 0.9, .repetition_penalty = 1.2, .seed = 1, .logprobs = 2};
  const std::vector<std::vector<Token>> prompts{{1, 2, 3}, {4}};
  const Completion wanted = llm.generate_batch(prompts, options).at(0);
  EXPECT_EQ(wanted.logprobs.at(3).likeliest.size(), 2);
  Generation generation = llm.stream(prompts[0], options);
  for (const Token token : wanted.tokens) EXPECT_EQ(generation.next().tokens, std::vector{token});
  EXPECT_EQ(generation.next().finish_reason, FinishReason::length);
}

TEST(Llm, FromC) {
  const TemporaryFolder folder;
  write_qwen3(folder.path());
  bl_llm* llm = nullptr;
  bl_llm_options loading{};
  loading.device = "cpu";
  loading.context = 301;
  ASSERT_NE(bl_llm_load(folder.path().c_str(), &loading, &llm), 0);
  loading.context = 0;
  ASSERT_EQ(bl_llm_load(folder.path().c_str(), &loading, &llm), 0) << bl_last_error();
  const std::array<Token, 2> prompt{7, toy_vocabulary};
  std::vector<float> logits(bl_llm_vocabulary(llm));
  ASSERT_EQ(bl_llm_logits(llm, prompt.data(), 1, logits.data()), 0);

  bl_generate_options options = BL_GENERATE_DEFAULTS;
  options.max_tokens = 1;
  bl_generation* generation = nullptr;
  ASSERT_NE(bl_llm_generate(llm, prompt.data(), 2, &options, &generation), 0);
  EXPECT_NE(std::string(bl_last_error()).find("the id 1100"), std::string::npos);
  ASSERT_EQ(bl_llm_generate(llm, prompt.data(), 1, &options, &generation), 0);
  bl_llm_free(llm);  // the generation keeps what it needs
  Token token = 0;
  bl_finish_reason reason = BL_NOT_FINISHED;
  for (const Token wanted : {likeliest_in(logits.data()), -1, -1}) {
    ASSERT_EQ(bl_generation_next(generation, &token, &reason), 0);
    EXPECT_EQ(token, wanted);
    EXPECT_EQ(reason, wanted < 0 ? BL_FINISHED_BY_LENGTH : BL_NOT_FINISHED);
  }
  bl_generation_free(generation);
}

}  // namespace
}  // namespace bitlathe
