// Holds more blocks than a device's memory may. A model reads its layers in a cycle, where dropping the least recently
// used would miss every time. So a fixed part stays resident, evenly spread, and the rest passes through two slots:
// one is read by a kernel while the next in the order last seen comes into the other.
#pragma once

#include <condition_variable>
#include <deque>
#include <mutex>
#include <thread>
#include <utility>

#include "runtime/tiers/backing.hpp"

namespace bitlathe::tiers {

class Store;
struct Slot;

// A weight's bytes. All but the first three are the store's, under its lock.
struct Block {
  Store* store;
  std::string name;
  std::int64_t size;

  Buffer home = {};  // while it is resident
  Slot* slot = nullptr;
  Copy copy = {};
  Block* next = nullptr;  // what was used after it
  int holders = 0;
  bool is_pinned = false;
  int priority = 0;
  double heat = 0;  // uses, of which the older count less
  std::int64_t last_use = 0;
};

struct Slot {
  Buffer memory;
  Block* block = nullptr;
  bool is_loading = false;
  Mark loaded = {};
  std::vector<Mark> readers = {};
  std::int64_t touched = 0;
};

// What only a block's weight can do. Neither is kept beyond the call that it is given to.
struct Owner {
  std::function<void(void* address)> place;  // called while nothing reads the old one
  std::function<void()> refill;              // from its source, to where it was placed
};

class Store : public std::enable_shared_from_this<Store> {
 public:
  struct Budget {
    std::int64_t memory;
    std::int64_t host;
    std::int64_t disk;
    std::int64_t arrays;   // bytes that count against `memory` and cannot move
    std::int64_t total;    // of all blocks, roughly,
    std::int64_t largest;  // and of one
  };

  Store(Engine& engine, const Budget& budget, std::function<std::string()> disk_folder);
  Store(const Store&) = delete;
  Store& operator=(const Store&) = delete;
  ~Store();

  // In the order of their expected use. The result keeps the store alive, and dropping it frees the block.
  std::shared_ptr<Block> adopt(std::string name, Buffer bytes, std::int64_t size);

  // After the last of them. False if all are resident, so that no store is needed.
  bool settle();

  // Between these the block is in the device's memory, for the stream's work. A thread may hold one at a time.
  // Without `is_use`, nothing is learnt from it.
  void acquire(Block& block, Stream stream, const Owner& owner, bool is_use);
  void release(Block& block, Stream stream) noexcept;

  // They take effect when it is next acquired.
  void pin(Block& block, bool is_pinned);
  void prioritize(Block& block, int priority);

  Tier tier_of(const Block& block);
  TierCounters counters();

 private:
  using Lock = std::unique_lock<std::mutex>;

  // placement.cpp: what is resident.
  [[nodiscard]] int slot_count() const;
  [[nodiscard]] std::int64_t room() const;  // for all that is resident
  [[nodiscard]] double heat_of(const Block& block) const;
  [[nodiscard]] Buffer copy_of(const Buffer& bytes, std::int64_t size, Stream stream) const;
  void note_use(Block& block);
  void demote(Block& block);
  void promote_if_due(Block& block, Stream stream);
  void forget(Block& block);

  // streaming.cpp: what is in the slots.
  Lock locked();
  void load(Block& block, Slot& slot, const Owner* owner, Lock& lock);
  Slot* idle_slot(std::span<Block* const> spared);
  bool prefetch_one(bool is_mover, Lock& lock);
  void prefetch(Lock& lock);
  void move_in_background();

  Engine* engine_;
  Budget budget_;
  Backing backing_;
  int process_;
  std::mutex mutex_;
  std::unique_ptr<std::condition_variable> changed_ = std::make_unique<std::condition_variable>();
  std::deque<Block> blocks_;
  std::deque<Slot> slots_;
  Buffer stream_;
  std::int64_t largest_ = 0;
  std::int64_t resident_ = 0;  // bytes
  double credit_ = 0;          // bytes that are due to stay resident
  bool streams_;
  Block* latest_ = nullptr;
  std::int64_t uses_ = 0;
  std::int64_t touches_ = 0;
  TierCounters reads_ = {};
  bool may_prefetch_ = false;
  bool is_ending_ = false;
  std::unique_ptr<std::thread> mover_;
};

}  // namespace bitlathe::tiers
