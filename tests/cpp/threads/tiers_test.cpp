#include <gtest/gtest.h>

#include <algorithm>
#include <filesystem>
#include <random>

#include "runtime/tiers/store.hpp"
#include "threaded_engine.hpp"

namespace bitlathe::tiers {
namespace {

constexpr std::int64_t block_size = 4096;
constexpr int block_count = 16;

// Block i is full of the byte i. Six fit: four resident, and two on their way.
class Stored {
 public:
  Stored(Engine& engine, std::int64_t host, std::int64_t disk, bool are_experts = false)
      : store(std::make_shared<Store>(
            engine, Store::Budget{6 * block_size, host, disk, 0, block_count * block_size, block_size},
            [] { return std::filesystem::temp_directory_path().string(); })) {
    for (int i = 0; i < block_count; ++i) {
      const Buffer bytes = engine.allocate(block_size);
      std::memset(bytes.get(), i, block_size);
      blocks.push_back(store->adopt(std::to_string(i), bytes, block_size, are_experts));
    }
    EXPECT_TRUE(store->settle());
  }

  void use(int i, Stream stream = nullptr) const {
    char* place = nullptr;
    store->acquire(
        *blocks[i], stream,
        {[&](void* address) { place = static_cast<char*>(address); }, [&] { std::memset(place, i, block_size); }},
        true);
    ThreadedEngine::post(stream, [=] { EXPECT_EQ(std::count(place, place + block_size, i), block_size); });
    store->release(*blocks[i], stream);
  }

  void cycle(int times, Stream stream = nullptr) const {
    for (int turn = 0; turn < times * block_count; ++turn) use(turn * 5 % block_count, stream);
  }

  std::shared_ptr<Store> store;
  std::vector<std::shared_ptr<Block>> blocks;
};

TEST(Tiers, ThreadsGetTheRightBytesFromEachTier) {
  for (const auto& [host, disk] : {std::pair(1 << 20, 0), {100, 0}, {0, 1 << 20}, {50, 3 * block_size}, {0, 0}}) {
    const Stored stored(host_engine(), host, disk);
    std::vector<std::jthread> users;
    for (unsigned seed = 0; seed < 3; ++seed) {
      users.emplace_back([&, seed] {
        std::mt19937 random(seed);
        for (int turn = 0; turn < 300; ++turn) {
          const int i = static_cast<int>(random() % (turn < 150 ? block_count : 3));
          if (turn % 50 == 0) stored.store->prioritize({&stored.blocks[i], 1}, turn / 50 % 2);
          stored.use(i);
        }
      });
    }
    users.clear();
    EXPECT_LE(stored.store->counters()[0].bytes, 6 * block_size);
  }
}

TEST(Tiers, ASlotIsNotFilledWhileAStreamReadsIt) {
  const Stored stored(threaded_engine(), 1 << 20, 0);
  const Buffer stream = threaded_engine().new_stream(false);
  stored.cycle(5, stream.get());
  threaded_engine().synchronize(stream.get());
}

TEST(Tiers, APinnedCopyRunsOnIntoTheNextPiece) {
  constexpr std::int64_t size = 9 << 20;
  Backing backing(host_engine(), 2 * size, 0, {});
  std::string bytes(size, 'a');
  EXPECT_EQ(backing.keep(bytes.data(), size, false).pinned.size(), 1U);
  bytes.back() = 'z';
  const Copy copy = backing.keep(bytes.data(), size, false);
  EXPECT_EQ(copy.pinned.size(), 2U);
  EXPECT_EQ(backing.keep(bytes.data(), 1, false).tier, Tier::source);
  std::string restored(size, ' ');
  backing.restore(copy, restored.data(), size, nullptr);
  EXPECT_TRUE(restored == bytes);
}

TEST(Tiers, ACycleKeepsItsResidentPartAndAHotBlockJoinsIt) {
  const Stored stored(host_engine(), 0, 1 << 20);
  stored.cycle(3);
  const std::int64_t before = stored.store->counters()[0].reads;
  stored.cycle(10);
  EXPECT_EQ(stored.store->counters()[0].reads - before, 10 * 4);
  ASSERT_EQ(stored.store->tier_of({&stored.blocks[1], 1}), Tier::disk);
  for (int turn = 0; turn < 30; ++turn) stored.use(1);
  EXPECT_EQ(stored.store->tier_of({&stored.blocks[1], 1}), Tier::device);
}

TEST(Tiers, ThreadsThatRouteApartGetTheirExperts) {
  for (Engine* engine : {&host_engine(), &threaded_engine()}) {
    const Stored stored(*engine, 1 << 20, 0, true);
    std::vector<std::jthread> users;
    for (unsigned seed = 0; seed < 3; ++seed) {
      users.emplace_back([&, seed] {
        std::mt19937 random(seed);
        for (int turn = 0; turn < 60; ++turn) {
          const auto first = static_cast<std::int64_t>(2 + random() % 9);
          const std::array<std::int64_t, 3> chosen{1, first, first + 5};
          stored.store->expect(stored.blocks, chosen);
          for (const std::int64_t expert : chosen) stored.use(static_cast<int>(expert));
        }
      });
    }
    users.clear();
    for (int turn = 0; turn < 3; ++turn) stored.use(1);  // a block moves in only while one thread holds it
    EXPECT_EQ(stored.store->tier_of({&stored.blocks[1], 1}), Tier::device);
  }
}

}  // namespace
}  // namespace bitlathe::tiers
