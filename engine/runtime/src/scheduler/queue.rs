//! The tasks that wait for a slot. Clients take turns, and each client's tasks keep their order.

use std::collections::VecDeque;

use super::Task;
use crate::RequestId;

#[derive(Default)]
pub struct Queue {
    /// One line for each client, none empty. The client that has waited longest for its turn is first.
    lines: VecDeque<VecDeque<Task>>,
}

impl Queue {
    pub fn len(&self) -> usize {
        self.lines.iter().map(VecDeque::len).sum()
    }

    pub fn is_empty(&self) -> bool {
        self.lines.is_empty()
    }

    fn line_of(&self, task: &Task) -> Option<usize> {
        task.request.client?;
        self.lines.iter().position(|line| line[0].shares_client(task))
    }

    pub fn push_new(&mut self, task: Task) {
        match self.line_of(&task) {
            Some(line) => self.lines[line].push_back(task),
            None => self.lines.push_back([task].into()),
        }
    }

    /// A paused task goes before those that have not started.
    pub fn push_paused(&mut self, task: Task) {
        let mut line = self.line_of(&task).and_then(|line| self.lines.remove(line)).unwrap_or_default();
        line.push_front(task);
        self.lines.push_front(line);
    }

    /// The line whose first task should start next: that of the client with the fewest running tasks.
    pub fn next_line(&self, running: &[Task]) -> Option<usize> {
        let mut best: Option<(usize, usize)> = None;
        for (index, line) in self.lines.iter().enumerate() {
            if running.iter().any(|task| task.is_reading_prompt_for(&line[0])) {
                continue;
            }
            let slots = line[0].slots_of_client(running);
            if slots == 0 {
                return Some(index);
            }
            if best.is_none_or(|(fewest, _)| slots < fewest) {
                best = Some((slots, index));
            }
        }
        best.map(|(_, index)| index)
    }

    pub fn first(&self, line: usize) -> &Task {
        &self.lines[line][0]
    }

    pub fn first_mut(&mut self, line: usize) -> &mut Task {
        &mut self.lines[line][0]
    }

    /// Takes a line's first task, and sends the rest of the line to the back.
    pub fn pop(&mut self, line: usize) -> Option<Task> {
        let mut line = self.lines.remove(line)?;
        let task = line.pop_front();
        if !line.is_empty() {
            self.lines.push_back(line);
        }
        task
    }

    pub fn remove(&mut self, id: RequestId) {
        for line in &mut self.lines {
            line.retain(|task| task.id != id);
        }
        self.lines.retain(|line| !line.is_empty());
    }

    pub fn iter(&self) -> impl Iterator<Item = &Task> {
        self.lines.iter().flatten()
    }

    pub fn iter_mut(&mut self) -> impl Iterator<Item = &mut Task> {
        self.lines.iter_mut().flatten()
    }
}
