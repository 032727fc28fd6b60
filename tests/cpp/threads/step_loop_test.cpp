#include "llm/step_loop.hpp"

#include <gtest/gtest.h>

#include <numeric>
#include <random>

#include "base/support/error.hpp"
#include "threaded_engine.hpp"

namespace bitlathe::llm {
namespace {

constexpr Token token_count = 1000;
constexpr Token poison = token_count;

Token successor_of(std::span<const Token> tokens) {
  return std::accumulate(tokens.begin(), tokens.end(), 0,
                         [](Token sum, Token token) { return (31 * sum + token + 7) % token_count; });
}

// A model whose cache holds the tokens themselves, and whose next token depends on all of them. Its steps run on a
// thread of their own. So a page that two sequences share, or that one has lost, changes the result.
class ToyModel {
 public:
  explicit ToyModel(std::int64_t pages)
      : cache_(threaded_engine(), stream_.get(), {page_tokens * sizeof(Token), pages}),
        loop_({token_count, 200, {.prompt_rows = 100, .sequences = 8}, cache_},
              {std::bind_front(&ToyModel::start, this), std::bind_front(&ToyModel::finish, this), true}) {}
  ToyModel(const ToyModel&) = delete;
  ToyModel& operator=(const ToyModel&) = delete;
  ~ToyModel() { threaded_engine().synchronize(stream_.get()); }

  StepLoop& loop() { return loop_; }

 private:
  void start(const Batch& batch, int slot) {
    if (std::ranges::count(batch.rows, poison, &TokenRow::token) > 0) throw value_error("the step has failed");
    ThreadedEngine::post(stream_.get(), [this, batch, slot] { results_.at(slot) = latest_ = run(batch); });
    marks_.at(slot) = threaded_engine().mark(stream_.get());
  }

  std::span<const Choice> finish(int slot) {
    threaded_engine().wait_for(marks_.at(slot));
    return results_.at(slot);
  }

  [[nodiscard]] std::vector<Choice> run(const Batch& batch) const {
    const auto cached = [&](const TokenRow& row, std::int64_t position) -> Token& {
      const std::int64_t page = batch.pages.at(row.first_page + position / page_tokens);
      return static_cast<Token*>(batch.cache.address)[page * page_tokens + position % page_tokens];
    };
    for (const TokenRow& row : batch.rows)
      cached(row, row.position) = row.token >= 0 ? row.token : latest_.at(-1 - row.token).chosen.token;
    std::vector<Choice> choices(batch.settings.size());
    for (const Batch::Chunk& chunk : batch.chunks) {
      const TokenRow& last = batch.rows[chunk.first_row + chunk.rows - 1];
      std::vector<Token> tokens(last.position + 1);
      for (std::size_t i = 0; i < tokens.size(); ++i) tokens[i] = cached(last, static_cast<std::int64_t>(i));
      if (chunk.outputs > 0) choices[chunk.first_output].chosen.token = successor_of(tokens);
    }
    return choices;
  }

  Buffer stream_ = threaded_engine().new_stream(false);
  KvCache cache_;
  StepLoop loop_;
  std::vector<Choice> latest_;
  std::array<std::vector<Choice>, 2> results_;
  std::array<Mark, 2> marks_;
};

std::shared_ptr<Sequence> added_to(StepLoop& loop, const std::vector<Token>& prompt, std::int64_t count) {
  auto sequence = std::make_shared<Sequence>();
  sequence->tokens = prompt;
  sequence->prompt_length = std::ssize(prompt);
  sequence->final_length = std::ssize(prompt) + count;
  loop.add({&sequence, 1});
  return sequence;
}

void make_requests(StepLoop& loop, unsigned seed) {
  std::mt19937 random(seed);
  for (int request = 0; request < 12; ++request) {
    std::vector<Token> tokens(std::array{1, 100, 120, 190, 250}.at(random() % 5));
    for (Token& token : tokens) token = static_cast<Token>(random() % token_count);
    const std::size_t length = tokens.size() + 40;
    const std::shared_ptr<Sequence> sequence = added_to(loop, tokens, 40);
    const std::size_t cancelled_at = random() % 3 == 0 ? tokens.size() + random() % 20 : length;
    while (tokens.size() < cancelled_at) {
      const Completion piece = loop.take({&sequence, 1}, seed % 2 == 0 ? Until::any_token : Until::all_finish)[0];
      ASSERT_FALSE(piece.tokens.empty());
      for (const Token token : piece.tokens) {
        ASSERT_EQ(token, successor_of(tokens));
        tokens.push_back(token);
      }
      EXPECT_EQ(piece.finish_reason == FinishReason::length, tokens.size() == length);
    }
    loop.cancel(*sequence);
  }
}

TEST(StepLoop, ThreadsShareACacheThatIsTooSmall) {
  ToyModel model(5);
  {
    std::vector<std::jthread> threads;
    for (unsigned seed = 0; seed < 6; ++seed) threads.emplace_back(make_requests, std::ref(model.loop()), seed);
  }
  EXPECT_EQ(model.loop().counters().pages_in_use, 0);
}

TEST(StepLoop, APausedSequenceResumes) {
  ToyModel model(4);
  std::vector<Token> tokens(100, 5);
  const Sequences both{added_to(model.loop(), tokens, 200), added_to(model.loop(), tokens, 200)};
  while (tokens.size() < 300) tokens.push_back(successor_of(tokens));
  for (const Completion& completion : model.loop().take(both, Until::all_finish))
    EXPECT_EQ(completion.tokens, std::vector(tokens.begin() + 100, tokens.end()));
  EXPECT_GT(model.loop().counters().pauses, 0);
}

TEST(StepLoop, GoesOnAfterAStepHasFailed) {
  ToyModel model(4);
  EXPECT_THROW(model.loop().take(Sequences{added_to(model.loop(), {1, poison}, 5)}, Until::all_finish), Error);
  make_requests(model.loop(), 0);
  EXPECT_EQ(model.loop().counters().pages_in_use, 0);
}

}  // namespace
}  // namespace bitlathe::llm
