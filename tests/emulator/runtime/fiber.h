// A stack of its own for each GPU thread, and a switch between them that makes no system call.
#pragma once

namespace machine {

struct Context { void* registers[5]; };  // as __builtin_setjmp fills them

[[noreturn]] void jump_to(Context& to);
void switch_context(Context& from, Context& to);

// The context that calls `body` from the top of stack number `index`. `body` must never return.
Context fresh_fiber(unsigned index, void (*body)());

}  // namespace machine
