#include "fiber.h"

#include <sys/mman.h>
#include <ucontext.h>

#include <vector>

namespace machine {
namespace {

constexpr size_t STACK_BYTES = 256 << 10;

std::vector<Context> stack_tops;
Context maker;
ucontext_t newborn;
void (*fiber_body)();

// Its frame is never left, so the context saved here can start any number of threads.
[[gnu::no_sanitize_address]] void stack_top() {
  if (!__builtin_setjmp(stack_tops.back().registers)) jump_to(maker);
  fiber_body();
}

[[gnu::noipa]] void add_stack() {
  size_t stagger = stack_tops.size() % 251 * 256;  // keeps the stacks' tops in different cache sets
  stack_tops.emplace_back();
  getcontext(&newborn);
  newborn.uc_stack.ss_sp = mmap(nullptr, STACK_BYTES, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  newborn.uc_stack.ss_size = STACK_BYTES - stagger;
  makecontext(&newborn, stack_top, 0);
  if (!__builtin_setjmp(maker.registers)) setcontext(&newborn);
}

}  // namespace

[[gnu::noipa, gnu::no_sanitize_address]] void jump_to(Context& to) { __builtin_longjmp(to.registers, 1); }

[[gnu::noipa, gnu::no_sanitize_address]] void switch_context(Context& from, Context& to) {
  if (!__builtin_setjmp(from.registers)) jump_to(to);
}

Context fresh_fiber(unsigned index, void (*body)()) {
  while (stack_tops.size() <= index) add_stack();
  fiber_body = body;
  return stack_tops[index];
}

}  // namespace machine
