#include "base/layout/layout.hpp"

#include <gtest/gtest.h>
#include <rapidcheck.h>

#include "base/layout/banks.hpp"
#include "bitlathe/error.hpp"

namespace bitlathe {
namespace {

using Index = Layout::Index;

Layout mma_a() {
  return {{{"element", {{0, 1}, {8, 0}, {0, 8}}}, {"lane", {{0, 2}, {0, 4}, {1, 0}, {2, 0}, {4, 0}}}},
          {{"row", 16}, {"column", 16}}};
}

// Adding one basis to another keeps a matrix invertible.
Layout random_bijection(const std::string& input, const std::string& output, int bits) {
  std::vector<Index> bases;
  for (int bit = 0; bit < bits; ++bit) bases.push_back({1 << bit});
  for (int step = 0; step < 20; ++step) {
    const int to = *rc::gen::inRange(0, bits);
    bases[to][0] ^= bases[(to + *rc::gen::inRange(1, bits)) % bits][0];
  }
  return {{{input, bases}}, {{output, 1 << bits}}};
}

TEST(Layout, MatchesThePtxManualsFormulaForMma) {
  for (std::int64_t lane = 0; lane < 32; ++lane) {
    for (std::int64_t i = 0; i < 8; ++i) {
      EXPECT_EQ(mma_a().apply(Index{i, lane}),
                (Index{lane / 4 + (i % 4 < 2 ? 0 : 8), lane % 4 * 2 + i % 2 + (i < 4 ? 0 : 8)}));
    }
  }
}

TEST(Layout, ComposesAndInverts) {
  EXPECT_TRUE(rc::check([] {
    const int bits = *rc::gen::inRange(2, 7);
    const int copies = *rc::gen::element(1, 3, 6, 13);
    const Layout inner = random_bijection("a", "b", bits).repeat("a", "b", copies);
    const Layout outer = random_bijection("b", "c", bits).repeat("b", "c", copies);
    const Layout both = outer.compose(inner);
    for (std::int64_t a = 0; a < copies << bits; ++a) {
      RC_ASSERT(both.apply(Index{a}) == outer.apply(inner.apply(Index{a})));
      RC_ASSERT(both.inverse().apply(both.apply(Index{a})) == Index{a});
    }
  }));
}

TEST(Layout, RefusesWhatItCannotDo) {
  EXPECT_THROW((void)Layout({{"a", {{1}, {1}}}}, {{"b", 4}}).inverse(), Error);
  EXPECT_THROW((void)mma_a().compose(mma_a()), Error);
  EXPECT_THROW((void)mma_a().apply(Index{8, 0}), Error);
}

TEST(Banks, ASwizzleRemovesTheConflictsOfAColumnOfChunks) {
  for (const std::int64_t columns : {16, 32, 64, 128}) {
    const Layout by_rows = Layout({}, {{"row", 1}, {"column", columns}}).repeat("lane", "row", 8);
    const Layout plain = Layout({}, {}).repeat("column", "offset", columns).repeat("row", "offset", 8);
    EXPECT_EQ(bank_conflicts(plain.compose(by_rows), 2, 16), std::min<std::int64_t>(columns / 8, 8) - 1);
    EXPECT_EQ(bank_conflicts(swizzled(8, columns, 2).compose(by_rows), 2, 16), 0);
  }
}

}  // namespace
}  // namespace bitlathe
