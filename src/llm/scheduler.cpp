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

std::int32_t count_of(const auto& items) { return static_cast<std::int32_t>(items.size()); }

std::exception_ptr logits_are_not_finite() {
  return std::make_exception_ptr(
      value_error("the model's logits are not finite: its weights are damaged, or its numbers overflow float16. "
                  "In that case load it with activations=\"bfloat16\" on a GPU, or with activations=None"));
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

SchedulerCounters BatchScheduler::counters() const {
  SchedulerCounters counters = counters_;
  counters.pages_in_use = cache_->pages_in_use();
  return counters;
}

void BatchScheduler::add(const std::shared_ptr<Sequence>& sequence) {
  sequence->arrival = arrivals_++;
  if (rows_wanted(*sequence) == 0) return end(*sequence, FinishReason::length);
  unfinished_[sequence->arrival] = sequence;
  if (!sequence->awaits_caller()) waiting_[rank_of(*sequence)] = sequence;
}

void BatchScheduler::allow(const std::shared_ptr<Sequence>& sequence, std::span<const std::uint8_t> tokens) {
  if (std::ssize(tokens) * 8 < vocabulary_)
    throw value_error("a mask has {} bits, but there are {} tokens", tokens.size() * 8, vocabulary_);
  sequence->allowed.assign(tokens.begin(), tokens.end());
  if (!sequence->is_running && !sequence->has_ended) waiting_[rank_of(*sequence)] = sequence;
}

void BatchScheduler::index(Sequence& sequence) {
  const std::int64_t certain = sequence.is_draft ? sequence.prompt_length - 1 : std::ssize(sequence.tokens);
  if (!sequence.logits.memory)
    cache_->index(sequence.pages, std::span(sequence.tokens).first(std::min(sequence.cached, certain)));
}

void BatchScheduler::drop_pages(Sequence& sequence) {
  index(sequence);
  cache_->release(sequence.pages);
  sequence.cached = 0;
}

// The last token is always computed, for its logits.
void BatchScheduler::reuse_prefix(Sequence& sequence) {
  sequence.is_long = sequence.length() > short_length_;
  const std::int64_t most = sequence.is_draft ? sequence.prompt_length - 1 : std::ssize(sequence.tokens) - 1;
  if (!sequence.logits.memory)
    sequence.cached = cache_->reuse(sequence.pages, std::span(sequence.tokens).first(most), sequence.is_long);
}

void BatchScheduler::stop_running(Sequence& sequence) {
  drop_pages(sequence);
  if (sequence.settings.history >= 0) free_histories_.push_back(std::exchange(sequence.settings.history, -1));
  if (std::exchange(sequence.is_running, false))
    std::erase_if(running_, [&](const auto& held) { return held.get() == &sequence; });
}

void BatchScheduler::end(Sequence& sequence, FinishReason reason) {
  if (std::exchange(sequence.has_ended, true)) return;
  sequence.untaken.finish_reason = reason;
  stop_running(sequence);
  waiting_.erase(rank_of(sequence));
  unfinished_.erase(sequence.arrival);
}

void BatchScheduler::fail(Sequence& sequence, std::exception_ptr failure) {
  if (!sequence.has_ended) sequence.failure = std::move(failure);
  end(sequence);
}

void BatchScheduler::recompute_all() {
  for (const auto& sequence : Sequences(running_)) pause(sequence);
  cache_->forget_prefixes();
}

bool BatchScheduler::is_oldest(const Sequence& sequence) const {
  return unfinished_.begin()->first == sequence.arrival;
}

std::shared_ptr<Sequence> BatchScheduler::next_to_pause() const {
  return running_.rbegin()[running_.size() > 1 && is_oldest(*running_.back()) ? 1 : 0];
}

// When it resumes, it computes again whatever the cache has not kept.
void BatchScheduler::pause(const std::shared_ptr<Sequence>& sequence) {
  stop_running(*sequence);
  if (!sequence->awaits_caller()) waiting_[rank_of(*sequence)] = sequence;
  ++counters_.pauses;
}

void BatchScheduler::make_room() {
  for (const auto& sequence : Sequences(running_)) {
    if (sequence->is_running && !sequence->is_long && sequence->length() > short_length_ &&
        rows_wanted(*sequence) > 0) {
      drop_pages(*sequence);
      reuse_prefix(*sequence);
    }
    while (sequence->is_running && !cache_->extend(sequence->pages, pages_wanted(*sequence))) pause(next_to_pause());
  }
}

// A page is kept free for each that runs, so that none is paused as soon as it has begun.
bool BatchScheduler::try_to_start(const std::shared_ptr<Sequence>& held) {
  if (running() == limits_.sequences) return false;
  Sequence& sequence = *held;
  reuse_prefix(sequence);
  const std::int64_t spare = cache_->most_pages() - cache_->pages_in_use() - running();
  if (cache_->pages_missing(sequence.pages, pages_wanted(sequence)) > spare ||
      !cache_->extend(sequence.pages, pages_wanted(sequence))) {
    drop_pages(sequence);
    return false;
  }
  if (sequence.length() == sequence.prompt_length) sequence.untaken.cached_tokens = sequence.cached;
  sequence.is_running = true;
  const auto rank = [](const auto& other) { return rank_of(*other); };
  running_.insert(std::ranges::upper_bound(running_, rank_of(sequence), {}, rank), held);
  waiting_.erase(rank_of(sequence));
  return true;
}

// The rows of prompts that would go first.
std::int64_t BatchScheduler::backlog_before(const Sequence& sequence) const {
  std::int64_t rows = 0;
  for (const auto& other : running_) {
    if (rank_of(*other) < rank_of(sequence) && rows_wanted(*other) > 1) rows += rows_wanted(*other);
  }
  return rows;
}

void BatchScheduler::admit() {
  while (!waiting_.empty()) {
    const auto oldest = waiting_.find(rank_of(*unfinished_.begin()->second));
    const std::shared_ptr<Sequence> next = (oldest != waiting_.end() ? oldest : waiting_.begin())->second;
    if (next->unseen > 0 || (!is_oldest(*next) && backlog_before(*next) >= limits_.prompt_rows)) return;
    if (try_to_start(next)) continue;
    if (running_.empty()) {
      fail(*next, std::make_exception_ptr(system_error("the device has no memory left for the keys and values of {} "
                                                       "tokens; free some, or shorten the prompt",
                                                       next->length())));
    } else if (const auto last = next_to_pause(); last->priority < next->priority && !is_oldest(*last)) {
      pause(last);
    } else {
      return;
    }
  }
}

void BatchScheduler::add_history(Batch& batch, Sequence& sequence) {
  if (!sequence.is_constrained && (!sequence.needs_history() || sequence.settings.history >= 0)) return;
  if (sequence.settings.history < 0) {
    sequence.settings.history = free_histories_.back();
    free_histories_.pop_back();
  }
  std::vector<std::int32_t> counts(vocabulary_);
  for (std::int64_t i = 0; const Token token : sequence.tokens)
    counts[token] = i++ < sequence.prompt_length ? in_prompt : counts[token] + chosen_once;
  for (std::size_t token = 0; token < counts.size() && sequence.is_constrained; ++token) {
    if ((sequence.allowed[token / 8] >> token % 8 & 1) == 0) counts[token] = forbidden;
  }
  for (const Token token : sequence.suppressed) counts[token] = forbidden;
  sequence.allowed.clear();
  batch.histories.push_back({sequence.settings.history, std::move(counts)});
}

// A token that the host has not seen is named by its place among the last step's outputs. Drafted ones follow it.
void BatchScheduler::add_chunk(Batch& batch, const std::shared_ptr<Sequence>& held, std::int64_t rows) {
  Sequence& sequence = *held;
  const PageList& pages = sequence.pages;
  for (const auto* state : {pages.snapshot.empty() ? &pages.state : &pages.snapshot, &pages.state})
    batch.pages.insert(batch.pages.end(), state->begin(), state->end());
  Batch::Chunk chunk{held, count_of(batch.rows), static_cast<std::int32_t>(rows), count_of(batch.settings), 0};
  for (std::int32_t i = 0; i < chunk.rows; ++i) {
    const auto position = static_cast<std::int32_t>(sequence.cached++);
    const Token token = position < std::ssize(sequence.tokens) ? sequence.tokens[position]
                        : position < sequence.length()         ? -1 - sequence.latest_output
                                                               : sequence.draft[position - sequence.length()];
    batch.rows.push_back({token, position, count_of(batch.pages), sequence.is_long ? 1 : 0});
  }
  std::copy_n(pages.numbers.begin(), ceil_div(sequence.cached, page_tokens), std::back_inserter(batch.pages));
  const std::int64_t new_tokens = std::max<std::int64_t>(sequence.cached + 1 - sequence.length(), 0);
  chunk.outputs = sequence.logits.memory ? chunk.rows : static_cast<std::int32_t>(new_tokens);
  if (chunk.outputs > 0 && !sequence.logits.memory) {
    add_history(batch, sequence);
    ++sequence.unseen;
    sequence.latest_output = chunk.first_output;
  }
  for (std::int32_t left = chunk.outputs; left > 0; --left)
    batch.settings.emplace_back(sequence.settings).position = static_cast<std::int32_t>(sequence.cached + 1 - left);
  batch.chunks.push_back(std::move(chunk));
}

// Drafts take only outputs and pages that nothing else needs.
void BatchScheduler::add_chunks(Batch& batch) {
  Sequences drafted;
  Sequences prompts;
  for (std::int64_t spare_outputs = limits_.sequences - running(); const auto& sequence : running_) {
    const std::int64_t rows = sequence->awaits_caller() ? 0 : rows_wanted(*sequence);
    std::vector<Token>& draft = sequence->draft;
    draft.resize(rows == 1 ? std::min(std::ssize(draft), spare_outputs) : 0);
    if (!draft.empty() &&
        !cache_->extend(sequence->pages, ceil_div(sequence->length() + std::ssize(draft), page_tokens)))
      draft.clear();
    spare_outputs -= std::ssize(draft);
    if (!draft.empty()) drafted.push_back(sequence);
    if (rows == 1 && draft.empty()) add_chunk(batch, sequence, 1);
    if (rows > 1) prompts.push_back(sequence);
  }
  for (const auto& sequence : drafted) add_chunk(batch, sequence, 1 + std::ssize(sequence->draft));
  if (++steps_ % 10 == 0) std::ranges::stable_partition(prompts, [&](const auto& held) { return is_oldest(*held); });
  for (std::int64_t budget = limits_.prompt_rows; const auto& sequence : prompts) {
    const std::int64_t outputs_left = limits_.sequences - std::ssize(batch.settings);
    const std::int64_t rows = std::min({rows_wanted(*sequence), sequence->pages.next_stop() - sequence->cached, budget,
                                        sequence->logits.memory ? outputs_left : budget});
    if (rows == 0 || outputs_left == 0) break;
    add_chunk(batch, sequence, rows);
    budget -= rows;
  }
}

void BatchScheduler::schedule(Batch& batch) {
  batch.clear();
  for (const auto& sequence : running_) {
    index(*sequence);
    cache_->advance_state(sequence->pages, sequence->cached);
  }
  make_room();
  admit();
  add_chunks(batch);
  batch.cache = cache_->layout();
  if (!batch.chunks.empty() || waiting_.empty()) return;
  for (const auto& sequence : Sequences(running_)) {  // their callers may never come back
    if (sequence->awaits_caller() && sequence->unseen == 0) pause(sequence);
  }
}

// Penalties and constraints follow from each token in turn, so the rows of one step cannot have them.
std::vector<DraftRequest> BatchScheduler::draft_requests() const {
  std::vector<DraftRequest> requests;
  for (const auto& sequence : running_) {
    if (rows_wanted(*sequence) != 1 || sequence->needs_history() || sequence->is_constrained) continue;
    const std::int64_t longest = std::min(sequence->final_length - 1, sequence->is_long ? INT64_MAX : short_length_);
    if (longest > sequence->length()) requests.push_back({sequence, sequence->settings, longest - sequence->length()});
  }
  return requests;
}

void BatchScheduler::take_token(Sequence& sequence, const Choice& choice) {
  const Token token = choice.chosen.token;
  if (token < 0) return fail(sequence, logits_are_not_finite());
  sequence.tokens.push_back(token);
  sequence.untaken.tokens.push_back(token);
  if (sequence.settings.alternatives >= 0) {
    LogProbabilities& scores = sequence.untaken.logprobs.emplace_back(LogProbabilities{choice.chosen.log_probability});
    for (const auto& [other, score] : std::span(choice.alternatives).first(sequence.settings.alternatives))
      scores.likeliest.emplace_back(other, score);
  }
  if (std::ranges::count(sequence.stop_tokens, token) > 0) return end(sequence, FinishReason::stop);
  if (std::ssize(sequence.tokens) == sequence.final_length && !sequence.is_draft) end(sequence, FinishReason::length);
}

// A drafted token counts only if the model chose it too. So the tokens are those that it would have chosen one by one.
void BatchScheduler::take_tokens(Sequence& sequence, std::span<const Choice> choices) {
  const std::vector<Token> draft = std::exchange(sequence.draft, {});
  --sequence.unseen;
  sequence.cached -= std::ssize(choices) - 1;
  counters_.drafted_tokens += std::ssize(choices) - 1;
  take_token(sequence, choices[0]);
  for (std::size_t i = 1; i < choices.size() && !sequence.has_ended && sequence.tokens.back() == draft[i - 1]; ++i) {
    ++sequence.cached;
    ++counters_.accepted_tokens;
    take_token(sequence, choices[i]);
  }
}

void BatchScheduler::retire(const Batch& batch, std::span<const Choice> results) {
  for (const Batch::Chunk& chunk : batch.chunks) {
    Sequence& sequence = *chunk.sequence;
    if (sequence.has_ended || chunk.outputs == 0) continue;
    const std::span choices = results.subspan(chunk.first_output, chunk.outputs);
    if (!sequence.logits.memory) {
      take_tokens(sequence, choices);
    } else if (std::ranges::any_of(choices, [](const Choice& choice) { return choice.chosen.token < 0; })) {
      fail(sequence, logits_are_not_finite());
    } else if (batch.rows[chunk.first_row].position + chunk.rows == sequence.prompt_length) {
      end(sequence, FinishReason::length);
    }
  }
}

}  // namespace bitlathe::llm
