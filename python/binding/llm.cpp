// The engine: tokens in, tokens out.

#include "arrays.hpp"
#include "functions.hpp"
#include "llm/generator.hpp"

namespace bitlathe::python {
namespace {

using SharedGenerator = std::shared_ptr<llm::Generator>;

constexpr const char* generator_name = "bitlathe.Generator";
constexpr const char* request_name = "bitlathe.Request";

// Dropping it cancels the work.
struct HeldRequest {
  std::shared_ptr<llm::Sequence> sequence;
  Generation generation;
};

const SharedGenerator& generator_of(PyObject* object) { return inside<SharedGenerator>(object, generator_name); }

std::vector<Token> tokens_of(PyObject* tuple) {
  std::vector<Token> tokens;
  for (PyObject* item : items_of(tuple)) {
    const std::int64_t token = integer_of("a token", item);
    if (!std::in_range<Token>(token)) throw value_error("the id {} is in no vocabulary", token);
    tokens.push_back(static_cast<Token>(token));
  }
  return tokens;
}

// Modulo 2^64.
std::optional<std::uint64_t> optional_seed(PyObject* object) {
  if (object == Py_None) return std::nullopt;
  if (PyIndex_Check(object) == 0) throw type_error("seed must be a whole number, not {}", quote(object));
  return PyLong_AsUnsignedLongLongMask(steal(PyNumber_Index(object)).get());
}

std::optional<double> optional_number(std::string_view name, PyObject* object) {
  if (object == Py_None) return std::nullopt;
  const double number = PyFloat_AsDouble(object);
  if (PyErr_Occurred() == nullptr) return number;
  PyErr_Clear();
  throw type_error("{} must be a number, not {}", name, quote(object));
}

// The path is as for `load`. Its folder then has the tokenizer's files too.
SharedGenerator open_remote(const checkpoints::Remote& remote, const std::filesystem::path& path,
                            const LLMOptions& options) {
  return without_lock([&] {
    const auto mirror = std::make_shared<checkpoints::Mirror>(remote, path.filename(), path.parent_path());
    try {
      const checkpoints::Checkpoint checkpoint = llm::open_model(path, options.ignore, mirror);
      for (const char* file :
           {"tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "chat_template.jinja"}) {
        if (!checkpoint.metadata) mirror->add(file);
      }
      auto generator = llm::new_generator(checkpoint, options);
      mirror->check_unchanged();
      return generator;
    } catch (const Error& error) {
      throw Error(error.kind(), mirror->translated(error.what()));
    }
  });
}

Reference open_llm(Arguments in) {
  const std::filesystem::path path = path_of(in[0]);
  LLMOptions options{optional_string("the device", in[1]).value_or(""),
                     optional_string("weights", in[2]),
                     optional_integer("context", in[3]),
                     string_of("activations", in[4]),
                     optional_size("cache_limit", in[5]),
                     patterns_of(in[6])};
  options.batch_invariant = truth_of(in[9]);
  if (in[10] != Py_None) options.draft = path_of(in[10]).string();
  options.kv_cache = optional_string("kv_cache", in[11]);
  options.memory_limit = optional_size("memory_limit", in[12]);
  if (in[7] != Py_None) {
    options.progress = [report = in[7]](std::int64_t done, std::int64_t total) {
      const WithLock lock;
      steal(PyObject_CallFunction(report, "LL", static_cast<long long>(done), static_cast<long long>(total)));
    };
  }
  const auto open_local = [&] { return llm::new_generator(llm::open_model(path, options.ignore), options); };
  const SharedGenerator generator =
      in[8] == Py_None ? without_lock(open_local) : open_remote(remote_of(in[8]), path, options);
  const llm::Decoder& model = generator->model();
  return steal(Py_BuildValue(
      "OsLLLO", capsule(generator, generator_name).get(), model.facts->name.c_str(),
      static_cast<long long>(model.config.vocabulary), static_cast<long long>(generator->context()),
      static_cast<long long>(model.bytes_read_per_token()), tuple_of(generator->end_tokens(), PyLong_FromLong).get()));
}

Reference llm_logits(Arguments in) {
  const std::vector<Token> tokens = tokens_of(in[1]);
  return capsule(
      without_lock([&, generator = generator_of(in[0])] { return generator->logits(tokens); }, signal_has_raised),
      array_name);
}

GenerateOptions generate_options(PyObject* tuple) {
  const std::vector<PyObject*> in = items_of(tuple);
  const std::optional<std::int64_t> logprobs = optional_integer("logprobs", in.at(11));
  if (logprobs && !std::in_range<int>(*logprobs)) throw value_error("logprobs is {}, which is far too many", *logprobs);
  return {integer_of("max_tokens", in[0]),
          optional_number("temperature", in[1]),
          optional_integer("top_k", in[2]),
          optional_number("top_p", in[3]),
          optional_number("min_p", in[4]),
          optional_number("repetition_penalty", in[5]),
          optional_number("presence_penalty", in[6]),
          optional_number("frequency_penalty", in[7]),
          optional_seed(in[8]),
          tokens_of(in[9]),
          truth_of(in[10]),
          logprobs,
          priority_of(in.at(12))};
}

Reference llm_submit(Arguments in) {
  const SharedGenerator& generator = generator_of(in[0]);
  std::vector<std::vector<Token>> prompts;
  std::ranges::transform(items_of(in[1]), std::back_inserter(prompts), tokens_of);
  const GenerateOptions options = generate_options(in[2]);
  const auto submit = [&, are_constrained = truth_of(in[3])] {
    return generator->submit(prompts, options, are_constrained);
  };
  return tuple_of(without_lock(submit), [&](const auto& sequence) {
    return capsule(HeldRequest{sequence, {generator, sequence}}, request_name).release();
  });
}

PyObject* scores_tuple(const LogProbabilities& scores) {
  const Reference likeliest =
      tuple_of(scores.likeliest, [](const auto& pair) { return Py_BuildValue("if", pair.first, pair.second); });
  return Py_BuildValue("fO", scores.chosen, likeliest.get());
}

// For each request: its new tokens, their log-probabilities, why it has finished, and how much of its prompt was
// cached.
Reference llm_take(Arguments in) {
  llm::Sequences sequences;
  for (PyObject* request : items_of(in[1])) sequences.push_back(inside<HeldRequest>(request, request_name).sequence);
  const auto until = static_cast<llm::Until>(integer_of("until", in[2]));
  const std::vector<Completion> completions = without_lock(
      [&, generator = generator_of(in[0])] { return generator->loop().take(sequences, until); }, signal_has_raised);
  return tuple_of(completions, [](const Completion& completion) {
    constexpr std::array<const char*, 3> reasons{nullptr, "stop", "length"};
    return Py_BuildValue(
        "OOzL", tuple_of(completion.tokens, PyLong_FromLong).get(), tuple_of(completion.logprobs, scores_tuple).get(),
        reasons.at(static_cast<int>(completion.finish_reason)), static_cast<long long>(completion.cached_tokens));
  });
}

// The tokens that a constrained request may have next, as a bit for each.
Reference llm_allow(Arguments in) {
  char* bits = nullptr;
  Py_ssize_t size = 0;
  if (PyBytes_AsStringAndSize(in[2], &bits, &size) != 0) return steal(nullptr);
  generator_of(in[0])->loop().allow(inside<HeldRequest>(in[1], request_name).sequence,
                                    {reinterpret_cast<const std::uint8_t*>(bits), static_cast<std::size_t>(size)});
  return none();
}

Reference llm_counters(Arguments in) {
  const auto [pages, pauses, drafted, accepted] = generator_of(in[0])->loop().counters();
  return tuple_of(std::array{pages, pauses, drafted, accepted}, PyLong_FromLongLong);
}

Reference llm_load_kernels(Arguments in) {
  without_lock([generator = generator_of(in[0])] { generator->load_kernels(); }, signal_has_raised);
  return none();
}

Reference llm_fetched_bytes(Arguments in) {
  const std::unique_ptr<ExpertCache>& cache = generator_of(in[0])->model().expert_cache;
  return Reference(PyLong_FromLongLong(cache ? cache->fetched_bytes() : 0));
}

}  // namespace

std::vector<PyMethodDef> llm_functions() {
  return {method<open_llm, 13>("open_llm"),
          method<llm_logits, 2>("llm_logits"),
          method<llm_submit, 4>("llm_submit"),
          method<llm_take, 3>("llm_take"),
          method<llm_allow, 3>("llm_allow"),
          method<llm_counters, 1>("llm_counters"),
          method<llm_load_kernels, 1>("llm_load_kernels"),
          method<llm_fetched_bytes, 1>("llm_fetched_bytes"),
          {}};
}

}  // namespace bitlathe::python
