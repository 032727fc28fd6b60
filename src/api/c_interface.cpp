#include <cstring>
#include "base/support/error.hpp"
#include "base/types/array_view.hpp"
#include "base/types/dtype.hpp"
#include "bitlathe/bitlathe.h"
#include "bitlathe/bundle.hpp"
#include "bitlathe/llm.hpp"
#include "ops/matmul/matmul.hpp"

struct bl_weight {
  bitlathe::Weight held;
};

struct bl_llm {
  bitlathe::LLM held;
};

struct bl_generation {
  bitlathe::Generation held;
  bitlathe::Completion latest = {};
  std::size_t given = 0;  // of its tokens
};

namespace {

using bitlathe::ArrayView;
using bitlathe::DType;

static_assert(BL_INT8 == int(DType::int8) && BL_UINT8 == int(DType::uint8) && BL_INT32 == int(DType::int32) &&
              BL_FLOAT16 == int(DType::float16) && BL_BFLOAT16 == int(DType::bfloat16) &&
              BL_FLOAT32 == int(DType::float32));

thread_local std::string last_error;

template <typename Work>
int guarded(const Work& work) {
  try {
    work();
    return 0;
  } catch (const std::exception& error) {
    last_error = error.what();
    return 1;
  }
}

template <typename T>
T* given(std::string_view name, T* pointer) {
  if (pointer == nullptr) throw bitlathe::value_error("{} is NULL", name);
  return pointer;
}

ArrayView view_of(std::string_view name, const bl_array* pointer) {
  const bl_array& array = *given(name, pointer);
  if (array.rank < 0 || array.rank > 64 || (array.rank > 0 && array.shape == nullptr) || array.dtype < 0 ||
      array.dtype >= bitlathe::dtype_count) {
    throw bitlathe::value_error("{} has rank {} and dtype {}, which describes no array, or has no shape", name,
                                array.rank, array.dtype);
  }
  ArrayView view{array.data, static_cast<DType>(array.dtype), {array.shape, array.shape + array.rank}};
  if (array.strides != nullptr) view.strides.assign(array.strides, array.strides + array.rank);
  if (array.device != nullptr) view.device = array.device;
  return view;
}

std::optional<ArrayView> optional_view_of(std::string_view name, const bl_array* array) {
  return array != nullptr ? std::optional(view_of(name, array)) : std::nullopt;
}

std::optional<std::int64_t> group_size_of(std::int64_t size) { return size != 0 ? std::optional(size) : std::nullopt; }

template <typename Make>
int make_weight(bl_weight** result, const Make& make) {
  return guarded([&] {
    *given("the place for the weight", result) = nullptr;
    *result = new bl_weight{make()};
  });
}

std::span<const bitlathe::Token> tokens_at(const int32_t* tokens, int64_t count) {
  if (count < 0) throw bitlathe::value_error("count is {} but cannot be negative", count);
  return {count > 0 ? given("the tokens", tokens) : tokens, static_cast<std::size_t>(count)};
}

bitlathe::LLMOptions options_of(const bl_llm_options& chosen) {
  bitlathe::LLMOptions options{.batch_invariant = chosen.batch_invariant != 0};
  if (chosen.device != nullptr) options.device = chosen.device;
  if (chosen.weights != nullptr) options.weights = chosen.weights;
  if (chosen.context != 0) options.context = chosen.context;
  if (chosen.cache_limit != 0) options.cache_limit = chosen.cache_limit;
  if (chosen.draft != nullptr) options.draft = chosen.draft;
  if (chosen.kv_cache != nullptr) options.kv_cache = chosen.kv_cache;
  if (chosen.memory_limit != 0) options.memory_limit = chosen.memory_limit;
  for (const char* const* name = chosen.ignore; name != nullptr && *name != nullptr; ++name)
    options.ignore.emplace_back(*name);
  return options;
}

bitlathe::GenerateOptions options_of(const bl_generate_options& options) {
  const auto if_set = [](auto number) { return number < 0 ? std::nullopt : std::optional(number); };
  const std::span stops = tokens_at(options.stop_tokens, options.stop_count);
  return {.max_tokens = options.max_tokens,
          .temperature = if_set(options.temperature),
          .top_k = if_set(options.top_k),
          .top_p = if_set(options.top_p),
          .min_p = if_set(options.min_p),
          .repetition_penalty = if_set(options.repetition_penalty),
          .seed = if_set(options.seed),
          .stop_tokens = {stops.begin(), stops.end()},
          .ignore_eos = options.ignore_eos != 0};
}

}  // namespace

int bl_quantize(const bl_array* a, const char* format, int64_t group_size, bl_weight** weight) {
  return make_weight(
      weight, [&] { return bitlathe::quantize(view_of("a", a), given("format", format), group_size_of(group_size)); });
}

int bl_weight_from_codes(const bl_array* codes, const char* format, const bl_array* scales, const bl_array* zeros,
                         int64_t group_size, bl_weight** weight) {
  return make_weight(weight, [&] {
    return bitlathe::Weight::from_codes(view_of("codes", codes), given("format", format),
                                        {.scales = optional_view_of("scales", scales),
                                         .zeros = optional_view_of("zeros", zeros),
                                         .group_size = group_size_of(group_size)});
  });
}

int bl_weight_to(const bl_weight* weight, const char* device, bl_weight** moved) {
  return make_weight(moved, [&] { return given("weight", weight)->held.to(given("device", device)); });
}

void bl_weight_free(bl_weight* weight) { delete weight; }

int bl_matmul(const bl_array* x, const bl_weight* weight, const bl_array* bias, const bl_array* out,
              const char* activations, void* stream) {
  return guarded([&] {
    bitlathe::MatmulOptions options{.bias = optional_view_of("bias", bias), .stream = stream};
    if (activations != nullptr) options.activations = bitlathe::activations_named(activations);
    bitlathe::matmul(view_of("x", x), given("weight", weight)->held, view_of("out", out), options);
  });
}

int bl_load_bundle(const char* path, const char* trusted_key) {
  return guarded([&] {
    trusted_key == nullptr ? bitlathe::Bundle::load(given("path", path))
                           : bitlathe::Bundle::load(given("path", path), {trusted_key});
  });
}

int bl_llm_load(const char* path, const bl_llm_options* options, bl_llm** llm) {
  return guarded([&] {
    *given("the place for the model", llm) = nullptr;
    *llm = new bl_llm{bitlathe::LLM(given("path", path), options_of(options != nullptr ? *options : bl_llm_options{}))};
  });
}

void bl_llm_free(bl_llm* llm) { delete llm; }

int64_t bl_llm_vocabulary(const bl_llm* llm) { return llm != nullptr ? llm->held.vocabulary() : 0; }

int bl_llm_logits(const bl_llm* llm, const int32_t* tokens, int64_t count, float* logits) {
  return guarded([&] {
    const bitlathe::Array result = given("llm", llm)->held.logits(tokens_at(tokens, count));
    std::memcpy(given("logits", logits), result.view.data, bytes_of(result.view));
  });
}

int bl_llm_generate(const bl_llm* llm, const int32_t* prompt, int64_t count, const bl_generate_options* options,
                    bl_generation** generation) {
  return guarded([&] {
    *given("the place for the generation", generation) = nullptr;
    *generation =
        new bl_generation{given("llm", llm)
                              ->held.stream(tokens_at(prompt, count),
                                            options != nullptr ? options_of(*options) : bitlathe::GenerateOptions{})};
  });
}

int bl_generation_next(bl_generation* generation, int32_t* token, bl_finish_reason* reason) {
  return guarded([&] {
    auto& [held, latest, taken] = *given("generation", generation);
    *given("the place for the token", token) = -1;
    if (taken == latest.tokens.size()) std::tie(latest, taken) = std::pair(held.next(), 0);
    if (taken < latest.tokens.size()) *token = latest.tokens[taken++];
    if (reason != nullptr) *reason = *token < 0 ? static_cast<bl_finish_reason>(latest.finish_reason) : BL_NOT_FINISHED;
  });
}

void bl_generation_free(bl_generation* generation) { delete generation; }

const char* bl_last_error() { return last_error.c_str(); }
