#include "llm/scheduler.hpp"

#include <algorithm>
#include <numeric>

#include "base/support/error.hpp"
#include "base/support/integers.hpp"

namespace bitlathe::llm {
namespace {

// The last new token is never fed to the model.
std::int64_t rows_wanted(const Sequence& sequence) {
  return sequence.length() < sequence.final_length ? sequence.length() - sequence.cached : 0;
}

std::int64_t pages_wanted(const Sequence& sequence) {
  return ceil_div(sequence.cached + rows_wanted(sequence), page_tokens);
}

}  // namespace

void Batch::clear() {
  chunks.clear();
  rows.clear();
  pages.clear();
  settings.clear();
  histories.clear();
}

BatchScheduler::BatchScheduler(std::int64_t vocabulary, std::int64_t short_length, StepLimits limits, KvCache& cache)
    : vocabulary_(vocabulary),
      short_length_(short_length),
      limits_(limits),
      cache_(&cache),
      free_histories_(limits.sequences) {
  std::iota(free_histories_.rbegin(), free_histories_.rend(), 0);
}

void BatchScheduler::add(std::shared_ptr<Sequence> sequence) {
  if (rows_wanted(*sequence) == 0) return end(*sequence, FinishReason::length);
  waiting_.push_back(std::move(sequence));
}

void BatchScheduler::release(Sequence& sequence) {
  cache_->release(sequence.pages);
  sequence.cached = 0;
  if (sequence.settings.history >= 0) free_histories_.push_back(std::exchange(sequence.settings.history, -1));
  std::erase_if(running_, [&](const auto& held) { return held.get() == &sequence; });
}

void BatchScheduler::end(Sequence& sequence, FinishReason reason) {
  if (std::exchange(sequence.has_ended, true)) return;
  sequence.untaken.finish_reason = reason;
  sequence.tokens = std::vector<Token>();
  release(sequence);
  while (!waiting_.empty() && waiting_.front()->has_ended) waiting_.pop_front();
}

void BatchScheduler::fail(Sequence& sequence, std::exception_ptr failure) {
  if (!sequence.has_ended) sequence.failure = std::move(failure);
  end(sequence);
}

// It loses its pages, and computes them again when it resumes.
void BatchScheduler::pause_newest() {
  waiting_.push_front(running_.back());
  release(*waiting_.front());
  ++pauses_;
}

void BatchScheduler::make_room() {
  for (std::size_t i = 0; i < running_.size(); ++i) {
    Sequence& sequence = *running_[i];
    while (i < running_.size() && !cache_->extend(sequence.pages, pages_wanted(sequence))) pause_newest();
  }
}

// In the order of arrival. A page is kept free for each that runs, so that none is paused as soon as it has begun.
void BatchScheduler::admit(Batch& batch) {
  std::int64_t backlog = 0;
  for (const auto& sequence : running_) backlog += rows_wanted(*sequence) - 1;
  while (!waiting_.empty() && std::ssize(running_) < limits_.sequences && backlog < limits_.prompt_rows) {
    const std::shared_ptr<Sequence> held = waiting_.front();
    Sequence& sequence = *held;
    if (sequence.has_ended) {
      waiting_.pop_front();
      continue;
    }
    const std::int64_t spare = cache_->most_pages() - cache_->pages_in_use() - std::ssize(running_);
    if (sequence.unseen > 0 || pages_wanted(sequence) > spare) return;
    if (!cache_->extend(sequence.pages, pages_wanted(sequence))) {
      if (!running_.empty()) return;
      fail(sequence,
           std::make_exception_ptr(system_error(
               "the device has no memory left for the keys and values of {} tokens; free some, or shorten the "
               "prompt",
               sequence.length())));
      continue;
    }
    if (sequence.has_penalties()) {
      sequence.settings.history = free_histories_.back();
      free_histories_.pop_back();
      std::vector<std::int32_t> counts(vocabulary_);
      for (std::int64_t i = 0; const Token token : sequence.tokens)
        counts[token] = i++ < sequence.prompt_length ? in_prompt : counts[token] + chosen_once;
      batch.histories.push_back({sequence.settings.history, std::move(counts)});
    }
    backlog += rows_wanted(sequence);
    running_.push_back(held);
    waiting_.pop_front();
  }
}

void BatchScheduler::add_chunk(Batch& batch, const std::shared_ptr<Sequence>& held, std::int64_t rows) {
  Sequence& sequence = *held;
  const auto count_of = [](const auto& items) { return static_cast<std::int32_t>(items.size()); };
  Batch::Chunk chunk{held, count_of(batch.rows), static_cast<std::int32_t>(rows), count_of(batch.settings), 0};
  for (std::int32_t i = 0; i < chunk.rows; ++i) {
    const auto position = static_cast<std::int32_t>(sequence.cached++);
    const Token token =
        position < std::ssize(sequence.tokens) ? sequence.tokens[position] : -1 - sequence.latest_output;
    batch.rows.push_back({token, position, count_of(batch.pages), sequence.is_long ? 1 : 0});
  }
  std::copy_n(sequence.pages.begin(), ceil_div(sequence.cached, page_tokens), std::back_inserter(batch.pages));
  chunk.outputs = sequence.logits.memory ? chunk.rows : sequence.cached == sequence.length() ? 1 : 0;
  sequence.settings.position = static_cast<std::int32_t>(sequence.cached);
  batch.settings.insert(batch.settings.end(), chunk.outputs, sequence.settings);
  if (chunk.outputs > 0 && !sequence.logits.memory) {
    ++sequence.unseen;
    sequence.latest_output = chunk.first_output;
  }
  batch.chunks.push_back(std::move(chunk));
}

void BatchScheduler::schedule(Batch& batch) {
  batch.clear();
  for (const auto& sequence : running_) {
    if (!sequence->is_long && sequence->length() > short_length_ && rows_wanted(*sequence) > 0) sequence->cached = 0;
  }
  make_room();
  admit(batch);
  Sequences prompts;
  for (const auto& sequence : running_) {
    sequence->is_long = sequence->length() > short_length_;
    if (rows_wanted(*sequence) == 1) add_chunk(batch, sequence, 1);
    if (rows_wanted(*sequence) > 1) prompts.push_back(sequence);
  }
  for (std::int64_t budget = limits_.prompt_rows; const auto& sequence : prompts) {
    const std::int64_t outputs_left = limits_.sequences - std::ssize(batch.settings);
    const std::int64_t rows =
        std::min({rows_wanted(*sequence), budget, sequence->logits.memory ? outputs_left : budget});
    if (rows == 0 || outputs_left == 0) break;
    add_chunk(batch, sequence, rows);
    budget -= rows;
  }
  batch.cache = cache_->layout();
}

void BatchScheduler::take_token(Sequence& sequence, const Choice& choice) {
  const Token token = choice.chosen.token;
  --sequence.unseen;
  sequence.tokens.push_back(token);
  sequence.untaken.tokens.push_back(token);
  if (sequence.settings.alternatives >= 0) {
    LogProbabilities& scores = sequence.untaken.logprobs.emplace_back(LogProbabilities{choice.chosen.log_probability});
    for (const auto& [other, score] : std::span(choice.alternatives).first(sequence.settings.alternatives))
      scores.likeliest.emplace_back(other, score);
  }
  if (std::ranges::count(sequence.stop_tokens, token) > 0) return end(sequence, FinishReason::stop);
  if (std::ssize(sequence.tokens) == sequence.final_length) end(sequence, FinishReason::length);
}

void BatchScheduler::retire(const Batch& batch, std::span<const Choice> results) {
  for (const Batch::Chunk& chunk : batch.chunks) {
    Sequence& sequence = *chunk.sequence;
    if (sequence.has_ended || chunk.outputs == 0) continue;
    const std::span choices = results.subspan(chunk.first_output, chunk.outputs);
    if (std::ranges::any_of(choices, [](const Choice& choice) { return choice.chosen.token < 0; })) {
      fail(sequence, std::make_exception_ptr(value_error(
                         "the model's logits are not finite: its weights are damaged, or its numbers overflow float16. "
                         "In that case load it with activations=\"bfloat16\" on a GPU, or with activations=None")));
    } else if (!sequence.logits.memory) {
      take_token(sequence, choices[0]);
    } else if (batch.rows[chunk.first_row].position + chunk.rows == sequence.prompt_length) {
      end(sequence, FinishReason::length);
    }
  }
}

}  // namespace bitlathe::llm
