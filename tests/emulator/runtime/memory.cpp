// Shared memory, and the checks on addresses. Each block's memory ends near pages that cannot be touched.
#include <sanitizer/asan_interface.h>
#include <sys/mman.h>

#include <cstdint>
#include <cstring>

#include "cluster.h"

namespace machine {
namespace {

constexpr size_t WINDOW = 16 << 20, USABLE = 256 << 10;  // of each rank; the usable part ends in the middle

char* const windows =
    static_cast<char*>(mmap(nullptr, MAX_CLUSTER * WINDOW, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0));

char* end_of_usable(u32 rank) { return windows + rank * WINDOW + WINDOW / 2; }
char* start_of_shared(u32 rank) { return end_of_usable(rank) - (cluster.launch.shared_bytes + 1023) / 1024 * 1024; }

[[noreturn]] void fail_outside_shared(long offset) {
  fail("shared memory overrun: offset %ld is outside the launch's %u bytes", offset, cluster.launch.shared_bytes);
}

}  // namespace

void map_shared_memory() {
  for (u32 rank = 0; rank < cluster.launch.cluster_size; ++rank)
    mprotect(end_of_usable(rank) - USABLE, USABLE, PROT_READ | PROT_WRITE);
}

char* fresh_shared_memory(u32 rank) {
  char *start = start_of_shared(rank), *usable = end_of_usable(rank) - USABLE;
  ASAN_UNPOISON_MEMORY_REGION(usable, USABLE);
  memset(start, POISON, end_of_usable(rank) - start);
  ASAN_POISON_MEMORY_REGION(usable, USABLE);
  ASAN_UNPOISON_MEMORY_REGION(start, cluster.launch.shared_bytes);
  return start;
}

// Finds writes between the last byte asked for and the first page that traps.
[[gnu::no_sanitize_address]] void check_shared_memory_end(const Block& block) {
  for (char* byte = block.shared + cluster.launch.shared_bytes; byte < end_of_usable(block.rank); ++byte)
    if (*byte != char(POISON)) fail_outside_shared(byte - block.shared);
}

char* shared_memory() { return self->block->shared; }

u32 address_in_block(const void* pointer) {
  long offset = static_cast<const char*>(pointer) - self->block->shared;
  if (offset < 0 || offset > cluster.launch.shared_bytes) fail_outside_shared(offset);
  return SHARED_BASE + offset;
}

// As on the GPU, the high bits tell the blocks of a cluster apart.
u32 shared_address(const void* pointer) { return self->block->rank << 24 | address_in_block(pointer); }

void* in_block(const void* pointer, u32 bytes, u32 rank) {
  Block& block = block_of_rank(rank);
  if (!block.running) fail("block %u has exited, and its shared memory is still used", block.index);
  return shared_bytes(block, address_in_block(pointer), bytes);
}

char* shared_bytes(Block& block, u32 address, u32 size) {
  long offset = long(address) - SHARED_BASE;
  if (offset < 0 || offset + size > cluster.launch.shared_bytes) fail_outside_shared(offset);
  return block.shared + offset;
}

void fail_at_address(const void* pointer) {
  const char* byte = static_cast<const char*>(pointer);
  if (self && byte >= windows && byte < windows + MAX_CLUSTER * WINDOW) fail_outside_shared(byte - self->block->shared);
  fail("illegal address %p", pointer);
}

void expect_aligned(const void* pointer, u64 bytes, const char* what) {
  if (reinterpret_cast<uintptr_t>(pointer) % bytes)
    fail("misaligned %s: %p is no multiple of %llu", what, pointer, bytes);
}

// Where -fsanitize=alignment does not trap, it calls this in place of its own library.
struct SourceLine {
  const char* file;
  u32 line;
};

extern "C" void __ubsan_handle_type_mismatch_v1(const SourceLine* where, const void* pointer) {
  fail("misaligned word at %p in %s:%u", pointer, basename(where->file), where->line);
}

}  // namespace machine
