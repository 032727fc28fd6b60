#include "runtime/backends/cpu/cgroup.hpp"

#include <gtest/gtest.h>
#include <unistd.h>

#include <map>

#include "base/support/files.hpp"

namespace bitlathe::cpu {
namespace {

std::optional<int> limit_with(const std::map<std::string, std::string>& files) {
  const std::filesystem::path root = testing::TempDir() + "bitlathe-cgroup-" + std::to_string(getpid());
  for (const auto& [name, content] : files) {
    create_directories((root / name).parent_path());
    write_file_atomically(root / name, content);
  }
  const std::optional<int> limit = cgroup_limit(root);
  remove_all(root);
  return limit;
}

TEST(Cgroup, TheLeastOfTheProcessAndItsAncestorsCounts) {
  EXPECT_EQ(limit_with({{"proc/self/cgroup", "0::/a/b/c\n"},
                        {"sys/fs/cgroup/a/cpu.max", "250000 100000\n"},
                        {"sys/fs/cgroup/a/b/cpu.max", "800000 100000\n"},
                        {"sys/fs/cgroup/a/b/c/cpu.max", "max 100000\n"},
                        {"sys/fs/cgroup/other/cpu.max", "100000 100000\n"}}),
            3);
}

TEST(Cgroup, VersionOneHasAHierarchyForEachController) {
  EXPECT_EQ(limit_with({{"proc/self/cgroup", "5:cpuset:/other\n4:cpu,cpuacct:/job\n"},
                        {"sys/fs/cgroup/cpu/other/cpu.cfs_quota_us", "100000\n"},
                        {"sys/fs/cgroup/cpu/other/cpu.cfs_period_us", "100000\n"},
                        {"sys/fs/cgroup/cpu/job/cpu.cfs_quota_us", "200000\n"},
                        {"sys/fs/cgroup/cpu/job/cpu.cfs_period_us", "100000\n"}}),
            2);
}

TEST(Cgroup, AContainerSeesItsOwnGroupAsTheRoot) {
  EXPECT_EQ(limit_with({{"proc/self/cgroup", "0::/docker/id\n"}, {"sys/fs/cgroup/cpu.max", "400000 100000\n"}}), 4);
  EXPECT_EQ(limit_with({{"proc/self/cgroup", "0::/\n"}, {"sys/fs/cgroup/cpu.max", "max 100000\n"}}), std::nullopt);
}

}  // namespace
}  // namespace bitlathe::cpu
