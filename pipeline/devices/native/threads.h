// Runs numbered tasks on several threads. Apple's compiler has no OpenMP.
#pragma once

#include <atomic>
#include <condition_variable>
#include <mutex>
#include <new>
#include <thread>

#include "amx.h"

class Pool {
  public:
    typedef void (*Work)(const void* context, int task);

    // The calling thread takes tasks too. Throws std::bad_alloc if a task did.
    void run(int threads, int tasks, Work new_work, const void* new_context) {
        std::lock_guard<std::mutex> alone(caller);
        std::unique_lock<std::mutex> lock(state);
        wanted = (threads < tasks ? threads : tasks) - 1;
        for (; helpers < wanted; helpers++) std::thread(&Pool::help, this, helpers).detach();
        work = new_work;
        context = new_context;
        next = 0;
        unfinished = total = tasks;
        out_of_memory = false;
        round++;
        posted.notify_all();
        take_tasks(lock);
        wait(lock, finished, [&] { return unfinished == 0; });
        if (out_of_memory) throw std::bad_alloc();
    }

  private:
    // Spins before it sleeps: a step has several rounds within a millisecond, and a sleeping thread is slow to wake.
    template <class Done>
    static void wait(std::unique_lock<std::mutex>& lock, std::condition_variable& signal, Done done) {
        lock.unlock();
        for (int turn = 0; turn < 2000 && !done(); turn++) std::this_thread::yield();
        lock.lock();
        signal.wait(lock, done);
    }

    void take_tasks(std::unique_lock<std::mutex>& lock) {
        WithoutSubnormals mode;
        AmxRegisters registers;
        while (next < total) {
            int task = next++;
            lock.unlock();
            try {
                work(context, task);
            } catch (const std::bad_alloc&) {
                out_of_memory = true;
            }
            lock.lock();
            if (--unfinished == 0) finished.notify_all();
        }
    }

    void help(int number) {
        std::unique_lock<std::mutex> lock(state);
        for (unsigned seen = 0;;) {
            wait(lock, posted, [&] { return round != seen; });
            seen = round;
            if (number < wanted) take_tasks(lock);
        }
    }

    std::mutex caller, state;
    std::condition_variable posted, finished;
    std::atomic<unsigned> round{0};
    std::atomic<int> unfinished{0};
    std::atomic<bool> out_of_memory{false};
    Work work = nullptr;
    const void* context = nullptr;
    int helpers = 0, wanted = 0, next = 0, total = 0;
};

inline Pool& pool() {
    static Pool* one = new Pool;  // Never destroyed: its threads outlive the exit handlers.
    return *one;
}

// Which thread takes which task varies, so a task's result must not depend on that.
template <class Task>
void in_parallel(int threads, int tasks, const Task& task) {
    auto work = [](const void* context, int number) { (*static_cast<const Task*>(context))(number); };
    pool().run(threads, tasks, work, &task);
}

// What a function returns to Python.
enum Status { DONE, OUT_OF_MEMORY, BAD_INPUT };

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
