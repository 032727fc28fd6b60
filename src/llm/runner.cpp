#include "llm/runner.hpp"

#include <algorithm>
#include <bit>

#include "base/support/environment.hpp"
#include "base/support/error.hpp"
#include "base/support/integers.hpp"
#include "base/types/array_view.hpp"
#include "runtime/arrays.hpp"

namespace bitlathe::llm {
namespace {

constexpr std::size_t most_prepared = 32;

template <typename Line>
std::span<Line> lines_of(const ArrayView& array) {
  return {static_cast<Line*>(array.data), static_cast<std::size_t>(array.shape[0])};
}

// A GPU has kernels of their own for them, which sum in another order.
std::int64_t singles_in(const Batch& batch, const Decoder& model) {
  if (model.batch_invariant) return 0;
  return std::ranges::find_if(batch.chunks, [](const Batch::Chunk& chunk) { return chunk.rows > 1; }) -
         batch.chunks.begin();
}

}  // namespace

StepRunner::StepRunner(const Decoder& model, Device& device, Stream stream, std::int64_t most_listed)
    : model_(&model),
      device_(&device),
      stream_(stream),
      most_listed_(most_listed),
      largest_(largest_step(device.facts.target)),
      memory_(device.allocate(StepArrays(model, largest_, nullptr).size)),
      arrays_(model, largest_, memory_.get()) {
  const std::int64_t size = StepInputs(largest_, most_listed, nullptr, "").size;
  inputs_ = device.allocate(size);
  for (Slot& slot : slots_)
    slot = {device.allocate_pinned(size), device.allocate_pinned(bytes_of(arrays_.results)), 0, {}};
}

// A GPU starts the tiles with the most keys first, so that its last blocks are short.
StepShape StepRunner::shape_of(const Batch& batch) {
  const Target& target = device_->facts.target;
  const bool on_cpu = target.family == Family::cpu;
  const std::int64_t singles = singles_in(batch, *model_);
  const auto most = static_cast<std::int32_t>(tile_rows(*model_));
  tiles_.clear();
  for (const Batch::Chunk& chunk : std::span(batch.chunks).subspan(on_cpu ? 0 : singles)) {
    for (std::int32_t first = 0; first < chunk.rows; first += most)
      tiles_.push_back({chunk.first_row + first, std::min(most, chunk.rows - first)});
  }
  std::ranges::sort(tiles_, std::greater(), [&](const QueryTile& tile) { return batch.rows[tile.first_row].position; });

  std::int64_t longest = 0;
  std::int64_t total = 0;
  for (const TokenRow& row : std::span(batch.rows).first(singles)) {
    longest = std::max<std::int64_t>(longest, row.position + 1);
    total += row.position + 1;
  }
  const std::int64_t rest = std::ssize(batch.rows) - singles;
  const auto any = [&](auto holds) { return std::ranges::any_of(batch.settings, holds); };
  return {.rows = padded_count(target, padded_count(target, singles) + rest),
          .singles = padded_count(target, singles),
          .tiles = padded_count(target, std::ssize(tiles_)),
          .chunks = model_->config.recurrent_layers() > 0 ? padded_count(target, std::ssize(batch.chunks)) : 0,
          .outputs = padded_count(target, std::ssize(batch.settings)),
          .splits = attention_splits(device_->facts, model_->config.layers.back().key_heads, longest, total),
          .gathers = rest > 0 || std::ssize(batch.settings) < singles,
          .filters = any([](const ChoiceSettings& settings) { return settings.filters(); }),
          .has_histories = any([](const ChoiceSettings& settings) { return settings.history >= 0; }),
          .has_log_probabilities = any([](const ChoiceSettings& settings) { return settings.alternatives >= 0; })};
}

// Gives how many bytes the device needs. The rows that fill up the singles lie between those and the rest.
std::int64_t StepRunner::write_inputs(const Batch& batch, const StepShape& shape, void* address) const {
  const StepInputs inputs(shape, std::ssize(batch.pages), address, "cpu");
  const std::int64_t singles = singles_in(batch, *model_);
  const auto moved = [&](std::int64_t row) {
    return static_cast<std::int32_t>(row < singles ? row : row - singles + shape.singles);
  };
  const std::span rows = lines_of<TokenRow>(inputs.rows);
  std::ranges::fill(rows, TokenRow{});
  for (std::int64_t i = 0; i < std::ssize(batch.rows); ++i) rows[moved(i)] = batch.rows[i];
  const std::span tiles = lines_of<QueryTile>(inputs.tiles);
  std::ranges::fill(tiles, QueryTile{});
  for (std::size_t i = 0; i < tiles_.size(); ++i) tiles[i] = {moved(tiles_[i].first_row), tiles_[i].count};
  const std::span chunks = lines_of<QueryTile>(inputs.chunks);
  for (std::size_t i = 0; i < chunks.size(); ++i)
    chunks[i] =
        i < batch.chunks.size() ? QueryTile{moved(batch.chunks[i].first_row), batch.chunks[i].rows} : QueryTile{};
  const std::span settings = lines_of<ChoiceSettings>(inputs.settings);
  std::fill(std::ranges::copy(batch.settings, settings.begin()).out, settings.end(), ChoiceSettings{});
  const std::span output_rows = lines_of<std::int32_t>(inputs.output_rows);
  std::ranges::fill(output_rows, 0);
  for (const Batch::Chunk& chunk : batch.chunks) {
    for (std::int32_t i = 0; i < chunk.outputs; ++i)
      output_rows[chunk.first_output + i] = moved(chunk.first_row + chunk.rows - chunk.outputs + i);
  }
  std::ranges::copy(batch.pages, lines_of<std::int32_t>(inputs.pages).begin());
  return inputs.size;
}

void StepRunner::upload_histories(const Batch& batch) {
  const std::int64_t size = model_->config.vocabulary * 4;
  for (const auto& [line, counts] : batch.histories) {
    if (!histories_) histories_ = device_->allocate(largest_.outputs * size);
    device_->upload(static_cast<std::byte*>(histories_.get()) + line * size, counts.data(), size, stream_);
  }
}

LaunchList StepRunner::launches_for(const StepShape& shape) const {
  return step_launches(*model_, shape,
                       {StepInputs(shape, most_listed_, inputs_.get(), device_->facts.memory), arrays_, cache_,
                        view_on(*device_, histories_.get(), DType::int32, arrays_.logits.shape)});
}

void StepRunner::load_kernels() try {
  if (device_->facts.target.family == Family::cpu) return;  // its own are built in
  Kernels kernels;
  for (const StepShape& shape : shapes_with_all_kernels(device_->facts.target, largest_.rows))
    kernels.merge(launches_for(shape).kernels());
  load_all(*device_, kernels);
} catch (const Error& error) {  // a bundle may have only those of small steps; one that needs more will fail
  warn(text("not every size of step has its kernels: {}", error.what()));
}

// All that was bound to the old one goes with it. Small ones double, so that this is rare.
void StepRunner::grow_workspace(std::int64_t size) {
  device_->synchronize(stream_);
  prepared_.clear();
  workspace_size_ = 0;
  workspace_.reset();
  const std::int64_t ample = size + std::clamp<std::int64_t>(size, 1 << 20, 32 << 20);
  workspace_ = device_->allocate(ample);
  workspace_size_ = ample;
}

// To record a graph takes longer than to start its launches once, so a shape gets one at its second use.
const Work& StepRunner::work_for(const StepShape& shape) {
  if (!prepared_.contains(shape)) {
    LaunchList list = launches_for(shape);
    Kernels kernels = list.kernels();
    if (steps_ == 0) kernels.merge(launches_for({.rows = 1, .singles = 1, .outputs = 1}).kernels());  // it comes next
    load_all(*device_, kernels);
    if (list.workspace_size > workspace_size_) grow_workspace(list.workspace_size);
    if (prepared_.size() == most_prepared) {
      device_->synchronize(stream_);
      prepared_.erase(std::ranges::min_element(prepared_, {}, [](const auto& pair) { return pair.second.last_use; }));
    }
    const bool may_record = !list.needs_host();
    prepared_.emplace(shape, Prepared{bound_to(*device_, std::move(list), workspace_), may_record});
  }
  Prepared& prepared = prepared_.at(shape);
  if (++prepared.uses == 2 && prepared.may_record) prepared.work = device_->record(prepared.work);
  prepared.last_use = steps_++;
  return prepared.work;
}

void StepRunner::download_logits(const Batch& batch) {
  for (const Batch::Chunk& chunk : batch.chunks) {
    const Array& wanted = chunk.sequence->logits;
    if (!wanted.memory) continue;
    const ArrayView part = slice(wanted.view, batch.rows[chunk.first_row].position, chunk.outputs);
    device_->download(part.data, slice(arrays_.logits, chunk.first_output, chunk.outputs).data, bytes_of(part),
                      stream_);
  }
}

void StepRunner::start(const Batch& batch, int slot_number) {
  if (std::exchange(cache_, batch.cache) != batch.cache) prepared_.clear();
  upload_histories(batch);
  const StepShape shape = shape_of(batch);
  const Work& work = work_for(shape);
  Slot& slot = slots_.at(slot_number);
  device_->queue_upload(inputs_.get(), slot.inputs.get(), write_inputs(batch, shape, slot.inputs.get()), stream_);
  work(stream_);
  download_logits(batch);
  slot.outputs = std::ssize(batch.settings);
  if (slot.outputs > 0)
    device_->queue_download(slot.results.get(), arrays_.results.data, slot.outputs * std::int64_t{sizeof(Choice)},
                            stream_);
  slot.done = device_->mark(stream_);
}

std::span<const Choice> StepRunner::finish(int slot_number) {
  const Slot& slot = slots_.at(slot_number);
  device_->wait_for(slot.done);
  return {static_cast<const Choice*>(slot.results.get()), static_cast<std::size_t>(slot.outputs)};
}

}  // namespace bitlathe::llm
