// Runs numbered tasks on several threads. Apple's compiler has no OpenMP.
#pragma once

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <mutex>
#include <new>
#include <thread>

#include "amx.h"

// Decoding one token takes hundreds of rounds of some microseconds each, so a round takes no lock while threads spin.
class Pool {
  public:
    typedef void (*Work)(const void* context, int task);

    // The calling thread takes tasks too. Throws std::bad_alloc if a task did.
    NOT_INLINE void run(int threads, int tasks, Work new_work, const void* new_context) {
        std::lock_guard<std::mutex> alone(caller);
        wanted = (threads < tasks ? threads : tasks) - 1;
        for (; helpers < wanted; helpers++) std::thread(&Pool::help, this, helpers).detach();
        work = new_work;
        context = new_context;
        out_of_memory = false;
        unfinished = total = tasks;
        untaken = tasks;
        if (sleepers) {
            std::lock_guard<std::mutex> lock(sleep);
            posted.notify_all();
        }
        take_tasks();
        while (!spin_until([&] { return unfinished == 0; })) std::this_thread::sleep_for(std::chrono::microseconds(50));
        if (out_of_memory) throw std::bad_alloc();
    }

  private:
    // Gives up after about a millisecond. It yields on the way, for a thread that it may be waiting for.
    template <class Done>
    static bool spin_until(Done done) {
        for (int turn = 0; turn < 512; turn++) {
            for (int i = 0; i < 64; i++) {
                if (done()) return true;
                relax();
            }
            std::this_thread::yield();
        }
        return false;
    }

    void take_tasks() {
        WithoutSubnormals mode;
        AmxRegisters registers;
        for (int left = untaken; left > 0; left = untaken) {
            if (!untaken.compare_exchange_weak(left, left - 1)) continue;
            try {  // The round cannot end before this task does, so `work`, `context` and `total` are its own.
                work(context, total - left);
            } catch (const std::bad_alloc&) {
                out_of_memory = true;
            }
            unfinished--;
        }
    }

    void help(int number) {
        auto has_work = [&] { return untaken > 0 && number < wanted; };
        for (;;) {
            while (spin_until(has_work)) take_tasks();
            std::unique_lock<std::mutex> lock(sleep);
            sleepers++;
            if (!has_work()) posted.wait(lock);  // Once awake it spins again, even if it has missed this round.
            sleepers--;
        }
    }

    std::mutex caller, sleep;
    std::condition_variable posted;
    std::atomic<int> untaken{0}, unfinished{0}, wanted{0}, sleepers{0};
    std::atomic<bool> out_of_memory{false};
    Work work = nullptr;
    const void* context = nullptr;
    int helpers = 0, total = 0;
};

inline Pool& pool() {
    static Pool* one = new Pool;  // Never destroyed: its threads outlive the exit handlers.
    return *one;
}

// Which thread takes which task varies, so a task's result must not depend on that.
template <class Task>
void in_parallel(int threads, int tasks, const Task& task, Pool& helpers = pool()) {
    auto work = [](const void* context, int number) { (*static_cast<const Task*>(context))(number); };
    helpers.run(threads, tasks, work, &task);
}

// The threads that work on one tile together.
struct Team {
    int threads = 1;
    int worker = 0;           // Teams that run side by side are numbered, and each adds to gradients of its own.
    Pool* helpers = &pool();  // A kernel in another library thus shares its caller's threads.

    Team of(int fewer) const { return {fewer, worker, helpers}; }

    // Calls `body(first, count)` for one range of `size` items in each thread. Ranges start at multiples of `unit`.
    template <class Body>
    void split(int size, int unit, const Body& body) const {
        int64_t units = (size + unit - 1) / unit;
        int parts = std::min<int64_t>(threads, units);
        auto task = [&](int part) NOT_INLINE {
            int first = units * part / parts * unit;
            body(first, std::min<int>(size, units * (part + 1) / parts * unit) - first);
        };
        if (parts > 1) in_parallel(parts, parts, task, *helpers);
        if (parts == 1) task(0);
    }

    template <class Body>
    void each(int size, const Body& body) const {
        split(size, 1, [&](int first, int count) {
            for (int i = first; i < first + count; i++) body(i);
        });
    }
};

// What a function returns to Python.
enum Status { DONE, OUT_OF_MEMORY };

template <class Body>
Status guarded(const Body& body) {
    try {
        body();
        return DONE;
    } catch (const std::bad_alloc&) {
        return OUT_OF_MEMORY;
    }
}

#define EXPORTED extern "C" __attribute__((visibility("default")))
