#include "bitlathe/llm.hpp"

#include "llm/generator.hpp"

namespace bitlathe {
namespace {

std::vector<std::vector<Token>> alone(std::span<const Token> prompt) { return {{prompt.begin(), prompt.end()}}; }

}  // namespace

Generation::Generation(std::shared_ptr<llm::Generator> generator, std::shared_ptr<llm::Sequence> sequence)
    : generator_(std::move(generator)), sequence_(std::move(sequence)) {}

Generation& Generation::operator=(Generation&& other) noexcept {
  Generation replaced(std::move(other));
  std::swap(generator_, replaced.generator_);
  std::swap(sequence_, replaced.sequence_);
  return *this;
}

Generation::~Generation() {
  if (sequence_) generator_->loop().cancel(*sequence_);
}

Completion Generation::next() { return generator_->loop().take({&sequence_, 1}, llm::Until::any_token)[0]; }

LLM::LLM(const std::filesystem::path& path, const LLMOptions& options)
    : generator_(llm::new_generator(llm::open_model(path, options.ignore), options)) {}

const std::string& LLM::device() const { return generator_->model().facts->name; }
std::int64_t LLM::vocabulary() const { return generator_->model().config.vocabulary; }
std::int64_t LLM::context() const { return generator_->context(); }

Array LLM::logits(std::span<const Token> tokens) const { return generator_->logits(tokens); }

Completion LLM::generate(std::span<const Token> prompt, const GenerateOptions& options) const {
  return generate_batch(alone(prompt), options)[0];
}

std::vector<Completion> LLM::generate_batch(std::span<const std::vector<Token>> prompts,
                                            const GenerateOptions& options) const {
  const llm::Sequences sequences = generator_->submit(prompts, options);
  std::vector<Generation> cancelled_if_interrupted;
  for (const auto& sequence : sequences) cancelled_if_interrupted.emplace_back(generator_, sequence);
  return generator_->loop().take(sequences, llm::Until::all_finish);
}

Generation LLM::stream(std::span<const Token> prompt, const GenerateOptions& options) const {
  return {generator_, generator_->submit(alone(prompt), options)[0]};
}

}  // namespace bitlathe
