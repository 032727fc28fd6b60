#include "llm/speculation/draft_model.hpp"

#include <algorithm>

#include "base/support/environment.hpp"
#include "base/support/error.hpp"

namespace bitlathe::llm {
namespace {

constexpr std::int64_t most_padding = 512;  // models with one tokenizer may pad their vocabularies differently

LLMOptions for_draft(LLMOptions options) {
  options.context.reset();
  options.memory_limit.reset();
  options.progress = nullptr;
  options.batch_invariant = false;
  return options;
}

}  // namespace

DraftModel::DraftModel(const std::filesystem::path& path, const Decoder& target, const LLMOptions& options,
                       Device& device, Stream stream)
    : model_(open_model(path, options.ignore), for_draft(options), device, stream),
      scheduler_(model_.new_scheduler()),
      target_vocabulary_(target.config.vocabulary),
      costs_(target) {
  if (std::abs(model_.decoder.config.vocabulary - target_vocabulary_) > most_padding) {
    throw value_error("the draft model '{}' has {} tokens, but the model has {}; take one with the same tokenizer",
                      path.string(), model_.decoder.config.vocabulary, target_vocabulary_);
  }
  costs_.guess = 0.03 + static_cast<double>(model_.decoder.bytes_read_per_token()) /
                            static_cast<double>(target.bytes_read_per_token());
}

// Keeps as much of the last draft as was accepted. Its first wrong token counts as a miss.
void DraftModel::catch_up(Follower& follower, std::span<const Token> tokens) const {
  Sequence& sequence = *follower.sequence;
  std::int64_t agreed = sequence.prompt_length;
  for (; agreed < std::min(std::ssize(sequence.tokens), std::ssize(tokens)); ++agreed) {
    follower.rate.note(sequence.tokens[agreed] == tokens[agreed]);
    if (sequence.tokens[agreed] != tokens[agreed]) break;
  }
  sequence.tokens.resize(agreed);
  for (const Token token : tokens.subspan(agreed))
    sequence.tokens.push_back(token < model_.decoder.config.vocabulary ? token : 0);
  sequence.prompt_length = sequence.final_length = std::ssize(tokens);
  sequence.cached = std::min({sequence.cached, agreed, sequence.prompt_length - 1});
}

// While drafts do not pay, the rate fades to the usual one, so they are tried again now and then.
void DraftModel::start(Follower& follower, const DraftRequest& request, std::int64_t running) {
  constexpr double usual_chance = 0.75;
  const std::vector<Token>& tokens = request.sequence->tokens;
  if (follower.sequence) catch_up(follower, tokens);
  const std::int64_t length =
      costs_.best_length([&](std::int64_t /*place*/) { return follower.rate.chance(usual_chance); },
                         std::min(request.most_tokens, model_.context - std::ssize(tokens)), running);
  if (length == 0) return follower.rate.fade();
  const bool is_new = !follower.sequence;
  if (is_new) {
    follower.sequence = std::make_shared<Sequence>();
    follower.sequence->is_draft = true;
    follower.sequence->settings = request.settings;
    follower.sequence->settings.alternatives = -1;
    catch_up(follower, tokens);
  }
  follower.sequence->final_length += length;
  if (is_new) scheduler_.add(follower.sequence);
}

void DraftModel::draft(std::span<const DraftRequest> requests, std::int64_t running) {
  auto earlier = std::exchange(followers_, {});
  for (const DraftRequest& request : requests) {
    followers_.insert(earlier.extract(request.sequence->arrival));
    start(followers_[request.sequence->arrival], request, running);
  }
  for (const auto& [_, follower] : earlier) {
    if (follower.sequence) scheduler_.end(*follower.sequence);
  }
  try {
    for (scheduler_.schedule(batch_); !batch_.chunks.empty(); scheduler_.schedule(batch_)) {
      model_.runner.start(batch_, 0);
      scheduler_.retire(batch_, model_.runner.finish(0));
    }
  } catch (const Error& error) {  // the target can go on alone
    log(text("a draft has failed: {}", error.what()));
    for (const Batch::Chunk& chunk : batch_.chunks) scheduler_.end(*chunk.sequence);
    scheduler_.recompute_all();
  }
  for (const DraftRequest& request : requests) {
    const std::shared_ptr<Sequence>& own = followers_.at(request.sequence->arrival).sequence;
    request.sequence->draft = own ? std::exchange(own->untaken.tokens, {}) : std::vector<Token>();
    for (Token& token : request.sequence->draft) token = token < target_vocabulary_ ? token : 0;
  }
}

}  // namespace bitlathe::llm
